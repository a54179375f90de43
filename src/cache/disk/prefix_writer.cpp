#include "cache/disk/prefix_writer.h"

#include <algorithm>
#include <utility>

#include "core/errors.h"

namespace ampflash {
namespace {

constexpr std::chrono::seconds kPauseAfterFailure{30};

}  // namespace

struct PrefixWriter::Job {
  struct Source {
    std::weak_ptr<Page> page;
    uint32_t version = 0;
    // Whether no sequence will write to the page again, so that later prefixes can share its file. False for a
    // recurrent state, and for the page that holds a prefix's last token.
    bool is_final = false;
    PageRef on_disk;      // the page's counterpart in `entry`
    bool is_new = false;  // set by the background thread: the page had no file, so this job writes one
  };

  std::shared_ptr<DiskEntry> entry;
  std::vector<Source> sources;
  int64_t page_bytes = 0;
  std::unique_ptr<Transfer> transfer;
  std::atomic<size_t> done = 0;  // the background thread has dealt with this many sources
  std::atomic<bool> has_ended = false;
  std::atomic<bool> has_failed = false;
  size_t checked = 0;
};

PrefixWriter::PrefixWriter(DiskStore& store, PageCache& cache, const CacheMemory& memory)
    : store_(store),
      cache_(cache),
      memory_(memory),
      buffer_(std::make_shared<Buffer>(memory.allocate_buffer())),
      usual_limit_(store.spec().bytes_per_hour),
      urgent_limit_(store.spec().urgent_bytes_per_hour) {}

PrefixWriter::~PrefixWriter() { cancel(); }

void PrefixWriter::poll(bool flushes) {
  if (job_) check_job();
  const Clock::time_point now = Clock::now();
  if (job_ || now < paused_until_) return;
  usual_limit_.refill(now);
  urgent_limit_.refill(now);
  // Only one prefix is considered in each call, since comparing it with all those on disk can take a millisecond.
  if (Prefix* prefix = choose(flushes)) consider(*prefix, flushes);
}

void PrefixWriter::cancel() {
  if (job_) job_->transfer->cancel();
  job_.reset();
}

// Of the prefixes that may need writing, returns the one that a later prompt is likeliest to use.
PrefixWriter::Prefix* PrefixWriter::choose(bool flushes) const {
  const auto rank = [](const Prefix& prefix) { return std::pair(prefix.standing, prefix.length()); };
  Prefix* best = nullptr;
  for (Prefix& prefix : cache_.prefixes().all()) {
    if (prefix.parked_request || prefix.standing == Standing::kObsolete || prefix.disk.is_done) continue;
    if (prefix.disk.waiting_bytes > 0 && !flushes && !may_write(prefix)) continue;
    if (best == nullptr || rank(prefix) > rank(*best)) best = &prefix;
  }
  return best;
}

// Whether a rate limit allows the write. Only an urgent write is allowed for a prefix that its conversation has already
// grown past.
bool PrefixWriter::may_write(const Prefix& prefix) const {
  return (prefix.standing == Standing::kCurrent && usual_limit_.allows(prefix.disk.waiting_bytes)) ||
         (prefix.disk.is_urgent && urgent_limit_.allows(prefix.disk.waiting_bytes));
}

void PrefixWriter::consider(Prefix& prefix, bool flushes) {
  const DiskCacheSpec& spec = store_.spec();
  const Text text{prefix.tokens, prefix.salt};
  if (prefix.length() < spec.min_tokens || store_.covers(text, prefix.pages)) {
    prefix.disk.is_done = true;
    return;
  }
  int64_t all_bytes = 0;
  int64_t new_bytes = 0;
  prefix.pages.for_each_page([&](const PageRef& page) {
    all_bytes += memory_.page_bytes();
    new_bytes += page->file.id == 0 ? memory_.page_bytes() : 0;
  });
  if (all_bytes + DiskEntry::encoded_bytes(text, prefix.pages) > spec.limit_bytes) {
    store_.report("a prefix is larger than --disk-cache-size");
    prefix.disk.is_done = true;
    return;
  }
  prefix.disk.waiting_bytes = std::max<int64_t>(1, new_bytes);
  prefix.disk.is_urgent = prefix.length() - store_.find(text).length >= spec.urgent_tokens;
  if (!flushes && !may_write(prefix)) return;
  usual_limit_.take(new_bytes);
  if (prefix.disk.is_urgent) urgent_limit_.take(new_bytes);
  prefix.disk = {};  // so that it is considered again when the write has ended
  start(prefix);
}

void PrefixWriter::start(const Prefix& prefix) {
  job_ = std::make_shared<Job>();
  job_->entry = std::make_shared<DiskEntry>(new_file_id(), prefix.tokens, prefix.salt, prefix.pages, prefix.is_fork());
  job_->page_bytes = memory_.page_bytes();
  std::vector<Place> places;
  const auto add = [&](PageRef& page, bool is_final) {
    const auto on_disk = std::make_shared<Page>(Page{.file = page->file});
    job_->sources.push_back({page, page->version, is_final, on_disk});
    places.push_back(page->place);
    page = on_disk;
  };
  for (SequencePages::Run& run : job_->entry->pages.groups) {
    for (PageRef& page : run.pages) add(page, &page != &run.pages.back());
  }
  for (PageRef& page : job_->entry->pages.state.pages) add(page, false);
  job_->transfer = std::make_unique<Transfer>(memory_, cache_.take_moves(), places);
  store_.post([job = job_, &store = store_, buffer = buffer_] {
    try {
      write_pages(*job, store, *buffer);
    } catch (const std::exception& error) {
      store.report(error.what());
      job->has_failed = true;
    }
    job->has_ended = true;
  });
}

// Runs on the background thread.
void PrefixWriter::write_pages(Job& job, DiskStore& store, const Buffer& buffer) {
  const CacheFolder& folder = store.folder();
  int64_t new_bytes = DiskEntry::encoded_bytes(job.entry->text(), job.entry->pages);
  int64_t kept_bytes = 0;
  // Touching a page's file shows whether it still exists, and protects it from the eviction below.
  for (const CacheFolder::Time now = CacheFolder::Time::clock::now(); Job::Source& source : job.sources) {
    const uint64_t id = source.on_disk->file.id;
    source.is_new = id == 0 || !folder.touch({FileKind::kPage, id}, now);
    (source.is_new ? new_bytes : kept_bytes) += job.page_bytes;
  }
  store.make_room(new_bytes, kept_bytes);
  for (size_t index = 0; index < job.sources.size(); job.done = ++index) {
    if (!job.sources[index].is_new) continue;
    const FileName name{FileKind::kPage, new_file_id()};
    try {
      job.sources[index].on_disk->file = {name.id, job.transfer->write(index, folder.create(name), buffer)};
    } catch (...) {
      folder.remove(name);
      throw;
    }
    if (job.transfer->is_cancelled()) {
      folder.remove(name);
      return;
    }
    store.update_stats([&](DiskStats& stats) { stats.written_bytes += job.page_bytes; });
  }
}

// Cancels the job if a page that it wrote since the last call has changed in the KV cache, or was freed. Once the job
// has succeeded, adds its prefix to the store.
void PrefixWriter::check_job() {
  Job& job = *job_;
  const bool has_ended = job.has_ended;
  for (const size_t done = job.done; job.checked < done; ++job.checked) {
    const Job::Source& source = job.sources[job.checked];
    if (!source.is_new) continue;
    const PageRef page = source.page.lock();
    if (!page || page->version != source.version) {
      job.transfer->cancel();
    } else if (source.is_final) {
      page->file = source.on_disk->file;
    }
  }
  if (!has_ended) return;
  if (job.has_failed) paused_until_ = Clock::now() + kPauseAfterFailure;
  if (!job.has_failed && !job.transfer->is_cancelled()) {
    store_.add(job.entry);
  } else {
    for (const Job::Source& source : std::span(job.sources).first(job.checked)) {
      const PageRef page = source.page.lock();
      const uint64_t id = source.on_disk->file.id;
      if (source.is_new && (!page || page->file.id != id))
        store_.post([&store = store_, id] { store.folder().remove({FileKind::kPage, id}); });
    }
  }
  job_.reset();
}

}  // namespace ampflash
