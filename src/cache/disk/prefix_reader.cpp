#include "cache/disk/prefix_reader.h"

#include <algorithm>
#include <utility>

#include "core/thread_pool.h"

namespace ampflash {
namespace {

// A read is given up, and the prompt prefilled instead, if the disk delivers nothing for this long.
constexpr std::chrono::seconds kPatience{10};

// Several threads read, since one reads and checksums only about 2 GB/s. They take half of the cores, to leave the
// rest to the engine and the HTTP server.
int reader_threads() { return std::clamp(available_cores() / 2, 2, 8); }

// Returns pages of the same shape as `stored`. Those that `resident` has on the card already, such as a shared system
// prompt's, are taken from there. The others are null.
SequencePages resident_part(const SequencePages& stored, const SequencePages& resident) {
  SequencePages pages = stored;
  pages.for_each_page([](PageRef& page) { page = nullptr; });
  for (size_t index = 0; index < resident.groups.size(); ++index) {
    const SequencePages::Run& run = stored.groups[index];
    const SequencePages::Run& other = resident.groups[index];
    for (int number = std::max(run.first_page, other.first_page); number < other.end_page(); ++number) {
      const PageRef& twin = other.pages[number - other.first_page];
      if (twin->file.id == run.pages[number - run.first_page]->file.id && !twin->place.on_host)
        pages.groups[index].pages[number - run.first_page] = twin;
    }
  }
  return pages;
}

}  // namespace

struct PrefixReader::Job {
  std::vector<PageFile> files;
  std::unique_ptr<Transfer> transfer;
  std::atomic<size_t> done = 0;
  std::atomic<uint64_t> bad_file = 0;  // the id of a file that is missing or damaged, or 0 if none is
};

PrefixReader::PrefixReader(DiskStore& store, PageCache& cache, const CacheMemory& memory)
    : store_(store), cache_(cache), memory_(memory), buffers_(reader_threads()), threads_(reader_threads()) {
  for (Buffer& buffer : buffers_) buffer = memory.allocate_buffer();
}

PrefixReader::~PrefixReader() { cancel(); }

void PrefixReader::start(const Text& text) {
  match_ = store_.find(text);
  const SequencePages stored = match_.entry->pages.part(cache_.layout(), match_.length, match_.length);
  {
    // `resident` must be gone before pages are allocated, or its references would keep evicted pages from being freed.
    const Match resident = cache_.prefixes().find(text);
    new_tokens_ = match_.length - resident.length;
    pages_ = resident_part(stored, resident.pages);
  }
  cache_.fill(pages_);

  std::vector<PageFile> files;
  stored.for_each_page([&](const PageRef& page) { files.push_back(page->file); });
  job_ = std::make_shared<Job>();
  std::vector<Place> places;
  auto file = files.begin();
  pages_.for_each_page([&](const PageRef& page) {
    if (page->file.id == 0) {
      job_->files.push_back(page->file = *file);
      places.push_back(page->place);
    }
    ++file;
  });
  job_->transfer = std::make_unique<Transfer>(memory_, cache_.take_moves(), places);
  for (size_t index = 0; index < places.size(); ++index)
    threads_.post([this, job = job_, index](int thread) { read_page(*job, index, buffers_[thread]); });
  counted_bytes_ = 0;
  last_progress_ = Clock::now();
}

// Runs on a background thread.
void PrefixReader::read_page(Job& job, size_t index, const Buffer& buffer) {
  if (job.transfer->is_cancelled() || job.bad_file != 0) return;
  const PageFile& page = job.files[index];
  try {
    // A missing file is not reported, since the user or another server may delete files at any time.
    const File file = store_.folder().open({FileKind::kPage, page.id});
    if (file && job.transfer->read(index, file, page.checksum, buffer)) {
      ++job.done;
      return;
    }
    if (file && !job.transfer->is_cancelled()) store_.report("a damaged file was found and deleted");
  } catch (const std::exception& error) {
    store_.report(error.what());
  }
  job.bad_file = page.id;
}

PrefixReader::Outcome PrefixReader::poll() {
  const bool is_complete = job_->done == job_->files.size();
  if (const int64_t bytes = job_->transfer->copied_bytes(); bytes > counted_bytes_) {
    store_.update_stats([&](DiskStats& stats) { stats.read_bytes += bytes - std::exchange(counted_bytes_, bytes); });
    last_progress_ = Clock::now();
  }
  Outcome outcome = Outcome::kLoaded;
  if (is_complete) {
    const DiskEntry& entry = *match_.entry;
    cache_.prefixes().keep({std::span(entry.tokens).first(match_.length), entry.salt}, pages_, match_.length,
                           entry.is_fork);
    store_.update_stats([&](DiskStats& stats) { stats.loaded_tokens += new_tokens_; });
  } else if (job_->bad_file != 0) {
    store_.remove_page(job_->bad_file);
    outcome = Outcome::kDamaged;
  } else if (Clock::now() > last_progress_ + kPatience) {
    store_.report("the disk did not answer");
    outcome = Outcome::kGaveUp;
  } else {
    return Outcome::kReading;
  }
  cancel();
  return outcome;
}

void PrefixReader::cancel() {
  if (!job_) return;
  job_->transfer->cancel();
  job_.reset();
  match_ = {};
  cache_.release(pages_);
}

}  // namespace ampflash
