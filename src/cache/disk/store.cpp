#include "cache/disk/store.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>
#include <utility>

namespace ampflash {
namespace {

// The most prefixes on disk for one model. Their tokens stay in memory, and each new prompt is compared with them all.
constexpr size_t kMostEntries = 512;
constexpr int64_t kMostEntryBytes = 128 << 20;

// Whether the first prefix starts with the second, and can be resumed from every position that the second can.
bool includes(const Text& text, const SequencePages& pages, const Text& other, const SequencePages& other_pages) {
  return text.salt == other.salt && pages.reach_as_far_back_as(other_pages) &&
         common_length(text.tokens, other.tokens) == std::ssize(other.tokens);
}

}  // namespace

DiskStore::DiskStore(DiskCacheSpec spec, const CacheLayout& layout)
    : spec_(std::move(spec)), layout_(layout), folder_(spec_) {
  // With a minimum of 0, even a prompt that matches nothing would count as worth reading from disk.
  spec_.min_tokens = std::max(spec_.min_tokens, kShortestPrefix);
  try {
    read_entries();
  } catch (const std::exception& error) {
    report(error.what());
  }
  post([this] { make_room(0, 0); });
}

void DiskStore::read_entries() {
  const std::vector<CacheFolder::Listed> files = folder_.list();
  for (const CacheFolder::Listed& listed : files | std::views::reverse) {
    if (current_.size() == kMostEntries) break;
    if (listed.name.kind != FileKind::kPrefix || listed.bytes > kMostEntryBytes) continue;
    std::string bytes(listed.bytes, '\0');
    if (const File file = folder_.open(listed.name); !file || !file.read(bytes)) continue;
    std::optional<DiskEntry> entry = DiskEntry::decode(bytes, spec_.identity, layout_);
    if (entry && entry->id == listed.name.id) current_.push_front(std::make_shared<DiskEntry>(std::move(*entry)));
  }
}

std::vector<EntryRef> DiskStore::all() const {
  std::vector entries(superseded_.begin(), superseded_.end());
  entries.insert(entries.end(), current_.begin(), current_.end());
  return entries;
}

DiskMatch DiskStore::find(const Text& text) const {
  DiskMatch match;
  for (const EntryRef& entry : all()) {
    const int length = std::min(entry->shared_length(text), static_cast<int>(text.tokens.size()) - 1);
    match.known = std::max(match.known, length);
    if (length < std::max(kShortestPrefix, match.length) || !entry->pages.reach_back_to(layout_, length)) continue;
    match.entry = entry;
    match.length = length;
  }
  return match;
}

bool DiskStore::covers(const Text& text, const SequencePages& pages) const {
  return std::ranges::any_of(all(),
                             [&](const EntryRef& entry) { return includes(entry->text(), entry->pages, text, pages); });
}

void DiskStore::note_use(const Text& text, int length, const ResumePoints& points) {
  std::vector<int> unserved{length};
  std::ranges::copy(points | std::views::keys, std::back_inserter(unserved));
  Entries passed;
  const std::vector<EntryRef> entries = all();
  for (const EntryRef& entry : entries | std::views::reverse) {
    const int shared = entry->shared_length(text);
    if (!is_same_conversation(shared, entry->length())) continue;
    const auto serves = [&](int point) { return point <= shared && entry->pages.reach_back_to(layout_, point); };
    if (std::erase_if(unserved, serves) > 0) {
      superseded_.remove(entry);
      current_.remove(entry);
      current_.push_back(entry);
      post([this, entry] { touch(*entry); });
    } else if (shared < length && !entry->is_fork && current_.remove(entry) > 0) {
      superseded_.push_back(entry);
      passed.push_back(entry);
    }
  }
  backdate(std::move(passed));
}

void DiskStore::add(EntryRef entry) {
  post([this, entry] {
    folder_.create({FileKind::kPrefix, entry->id}).write(entry->encode(spec_.identity));
    touch(*entry);
  });
  current_.push_back(entry);
  ++version_;
  remove_if([&](const EntryRef& old) {
    return old != entry && includes(entry->text(), entry->pages, old->text(), old->pages);
  });
  if (superseded_.size() + current_.size() <= kMostEntries) return;
  remove_if([oldest = all().front()](const EntryRef& old) { return old == oldest; });
}

void DiskStore::remove_page(uint64_t id) {
  remove_if([&](const EntryRef& entry) {
    bool needs_page = false;
    entry->pages.for_each_page([&](const PageRef& page) { needs_page |= page->file.id == id; });
    return needs_page;
  });
  post([this, id] { folder_.remove({FileKind::kPage, id}); });
}

void DiskStore::clear() {
  superseded_.clear();
  current_.clear();
  ++version_;
  post([this] {
    for (const CacheFolder::Listed& file : folder_.list()) folder_.remove(file.name);
    make_room(0, 0);
  });
}

void DiskStore::forget_evicted() {
  std::unique_lock lock(mutex_);
  const std::vector<uint64_t> ids = std::exchange(evicted_, {});
  lock.unlock();
  if (!ids.empty()) remove_if([&](const EntryRef& entry) { return std::ranges::count(ids, entry->id) > 0; });
}

// Deletes only the `.prefix` files. Their pages are left to eviction, since a prefix in memory may still reuse them.
void DiskStore::remove_if(const std::function<bool(const EntryRef&)>& predicate) {
  Entries removed;
  std::ranges::copy_if(all(), std::back_inserter(removed), predicate);
  for (const EntryRef& entry : removed) {
    superseded_.remove(entry);
    current_.remove(entry);
    ++version_;
    post([this, id = entry->id] { folder_.remove({FileKind::kPrefix, id}); });
  }
  backdate(std::move(removed));
}

void DiskStore::touch(const DiskEntry& entry) const {
  const CacheFolder::Time now = CacheFolder::Time::clock::now();
  folder_.touch({FileKind::kPrefix, entry.id}, now);
  entry.pages.for_each_page([&](const PageRef& page) { folder_.touch({FileKind::kPage, page->file.id}, now); });
}

// Dates the entries' files a year back, so that they are evicted first. Pages that they share with an entry in
// `current_` (a prefix that its conversation has not grown past) are exempt.
void DiskStore::backdate(Entries entries) {
  if (entries.empty()) return;
  post([this, entries = std::move(entries), current = current_] {
    std::unordered_set<uint64_t> exempt;
    for (const EntryRef& entry : current)
      entry->pages.for_each_page([&](const PageRef& page) { exempt.insert(page->file.id); });
    const CacheFolder::Time past = CacheFolder::Time::clock::now() - std::chrono::years(1);
    for (const EntryRef& entry : entries) {
      folder_.touch({FileKind::kPrefix, entry->id}, past);
      entry->pages.for_each_page([&](const PageRef& page) {
        if (exempt.insert(page->file.id).second) folder_.touch({FileKind::kPage, page->file.id}, past);
      });
    }
  });
}

void DiskStore::post(std::function<void()> task) {
  writer_.post([this, task = std::move(task)](int) {
    try {
      task();
    } catch (const std::exception& error) {
      report(error.what());
    }
  });
}

void DiskStore::make_room(int64_t new_bytes, int64_t kept_bytes) {
  const CacheFolder::Eviction eviction = folder_.make_room(new_bytes, kept_bytes);
  const std::scoped_lock lock(mutex_);
  stats_.used_bytes = eviction.bytes_left + new_bytes;
  evicted_.insert(evicted_.end(), eviction.own_prefixes.begin(), eviction.own_prefixes.end());
}

void DiskStore::report(std::string problem) {
  update_stats([&](DiskStats& stats) { stats.problem = std::move(problem); });
}

DiskStats DiskStore::stats() const {
  const bool busy = !writer_.idle();
  const std::scoped_lock lock(mutex_);
  DiskStats stats = stats_;
  stats.busy = busy;
  return stats;
}

}  // namespace ampflash
