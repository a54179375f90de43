#include "engine/sleep.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "cache/memory_plan.h"

namespace ampflash {
namespace {

constexpr const char* kMemoryTaken = "another program holds the memory that it needs";

int64_t bytes_of(const std::vector<ByteRange>& ranges) {
  int64_t bytes = 0;
  for (const ByteRange range : ranges) bytes += std::ssize(range);
  return bytes;
}

// A rank's device buffers. All but the weights and the KV cache go in `rest`, which sleep always copies to the host.
struct Contents {
  explicit Contents(ModelRunner& runner) : cache(runner.rank_cache().blocks()) {
    for (const ByteRange buffer : runner.rank().memory->buffers()) {
      if (buffer.data() != cache) (runner.is_weight_buffer(buffer.data()) ? weights : rest).push_back(buffer);
    }
  }

  // Adds the KV cache blocks that hold pages to `rest`, joining neighbours so that they are copied together.
  void add_blocks(const std::vector<bool>& is_taken, size_t block_bytes) {
    for (auto first = std::ranges::find(is_taken, true); first != is_taken.end();) {
      const auto end = std::find(first, is_taken.end(), false);
      rest.emplace_back(cache + (first - is_taken.begin()) * block_bytes, (end - first) * block_bytes);
      first = std::find(end, is_taken.end(), true);
    }
  }

  std::byte* cache;
  std::vector<ByteRange> weights;
  std::vector<ByteRange> rest;
};

int64_t running_blocks(const BlockPool& pool) { return pool.total_blocks() - pool.available_blocks(); }
int64_t taken_blocks(const BlockPool& pool) { return running_blocks(pool) + pool.idle_blocks(); }

}  // namespace

SleepReport Sleep::fall_asleep(SleepLevel level, int64_t host_bytes) {
  if (!stepper_.spec().placement.sleep_mode) throw SleepError("it was started without --enable-sleep-mode");
  if (level == SleepLevel::kWeightsDropped && changed_file()) level = SleepLevel::kWeightsOnHost;
  if (level > SleepLevel::kPaused && saved_.empty()) {
    free_memory(level, host_bytes);
  } else if (level == SleepLevel::kWeightsDropped) {
    for (Saved& saved : saved_) saved.weights = {};
    report_.level = level;
  }
  is_asleep_ = true;
  report_.host_bytes = 0;
  for (const Saved& saved : saved_)
    report_.host_bytes += static_cast<int64_t>(saved.weights.bytes() + saved.rest.bytes());
  return report_;
}

void Sleep::free_memory(SleepLevel level, int64_t host_bytes) {
  finish_device_work();
  std::vector<Contents> contents;
  int64_t weight_bytes = 0;
  int64_t room = host_bytes;  // the host memory left for the weights and the KV cache
  int64_t device_bytes = 0;
  for (const std::unique_ptr<ModelRunner>& runner : stepper_.runners()) {
    contents.emplace_back(*runner);
    weight_bytes += bytes_of(contents.back().weights);
    room -= bytes_of(contents.back().rest);
    device_bytes += bytes_of(runner->rank().memory->buffers());
  }

  const BlockPool& pool = stepper_.cache().pool();
  const int64_t block_bytes = stepper_.planned().layout.block_bytes();
  const int64_t page_bytes = block_bytes * std::ssize(contents);  // a page has a block on every rank
  const int64_t taken = taken_blocks(pool);
  if (weight_bytes + taken * page_bytes > room && !changed_file()) level = SleepLevel::kWeightsDropped;
  if (level == SleepLevel::kWeightsOnHost) room -= weight_bytes;
  if (const int64_t missing = running_blocks(pool) * page_bytes - room; missing > 0) {
    throw SleepError(concat("that needs ", spell_bytes(host_bytes + missing), " of host memory, and only ",
                            spell_bytes(host_bytes), " can be spared"));
  }
  evict_down_to(room / page_bytes);

  const std::vector<bool> is_taken = pool.taken_blocks();
  std::vector<Saved> saved(contents.size());
  const auto save = [&](const ModelRunner& runner) {
    const Rank& rank = runner.rank();
    Contents& own = contents[rank.shard.index];
    own.add_blocks(is_taken, block_bytes);
    if (level == SleepLevel::kWeightsDropped) own.weights.clear();
    saved[rank.shard.index] = {HostCopy(*rank.backend, own.weights, stepper_.threads_per_rank()),
                               HostCopy(*rank.backend, own.rest, stepper_.threads_per_rank())};
  };
  if (const std::optional<std::string> failure = attempt_on_each(save)) throw SleepError(*failure);

  // Waking will require `headroom_` free bytes beyond the buffers, for the driver's own allocations. Ask for at most
  // half of what is free now, or an engine that nearly fills its card could never wake.
  headroom_ = kDriverGrowthBytes;
  for (const Device& device : describe_devices(stepper_.spec().placement.devices))
    headroom_ = std::min(headroom_, device.free_bytes / 2);
  release_memory();
  saved_ = std::move(saved);
  report_ = {.level = level, .freed_bytes = device_bytes, .evicted_bytes = (taken - taken_blocks(pool)) * page_bytes};
}

// Stops all use of the device memory. Page copies that were planned for the next step are made now, since their source
// blocks may already count as free, and sleep does not save free blocks.
void Sleep::finish_device_work() {
  stepper_.flush_disk_cache();
  stepper_.apply(stepper_.cache().take_moves());
  synchronize();
}

void Sleep::synchronize() {
  stepper_.on_each_runner([](const ModelRunner& runner) { runner.rank().backend->synchronize(); });
}

void Sleep::release_memory() {
  stepper_.on_each_runner([](const ModelRunner& runner) {
    runner.rank().backend->forget_graphs();  // they hold device memory too
    runner.rank().memory->release();
  });
}

void Sleep::evict_down_to(int64_t blocks) {
  PageCache& cache = stepper_.cache();
  while (taken_blocks(cache.pool()) > blocks) {
    if (!cache.prefixes().evict_some(/*only_on_card=*/true))
      throw SleepError("the host has too little memory for the KV cache's contents");
  }
}

void Sleep::wake_up() {
  if (!saved_.empty()) restore_memory();
  saved_.clear();
  report_ = {};
  is_asleep_ = false;
}

void Sleep::restore_memory() {
  const bool reloads = report_.level == SleepLevel::kWeightsDropped;
  if (const std::optional<std::string> change = reloads ? changed_file() : std::nullopt)
    throw SleepError("its weights cannot be loaded again: " + *change);
  check_free_memory();

  const auto reclaim = [](const ModelRunner& runner) {
    if (!runner.rank().memory->reclaim()) throw Error(kMemoryTaken);
  };
  const auto refill = [&, threads = stepper_.threads_per_rank()](ModelRunner& runner) {
    const Rank& rank = runner.rank();
    if (reloads) runner.reload_weights(stepper_.planned().footprints[rank.shard.index], threads);
    saved_[rank.shard.index].weights.restore(*rank.backend, threads);
    saved_[rank.shard.index].rest.restore(*rank.backend, threads);
  };
  std::optional<std::string> failure = attempt_on_each(reclaim);
  if (!failure) failure = attempt_on_each(refill);
  if (!failure) return;
  synchronize();  // waits for a failed load's uploads; if the card itself has failed, this throws and ends the engine
  release_memory();
  throw SleepError(*failure);
}

// Throws unless each card has room for all of its buffers. Finding that out by allocating them could make another
// program run out of memory.
void Sleep::check_free_memory() const {
  for (const Device& device : describe_devices(stepper_.spec().placement.devices)) {
    const int64_t needed = report_.freed_bytes / std::ssize(saved_) * device.ranks + headroom_;
    if (!device.is_host && device.free_bytes < needed) {
      throw SleepError(concat(kMemoryTaken, ": ", device.name, " has ", spell_bytes(device.free_bytes), " free, and ",
                              spell_bytes(needed), " is needed"));
    }
  }
}

// If a checkpoint's file has changed since it was loaded, returns a message that says so.
std::optional<std::string> Sleep::changed_file() const {
  const CheckedSpec& checked = stepper_.planned();
  try {
    read_checkpoints({checked.target_weights.get(), checked.drafter_weights.get(), checked.vision_weights.get()},
                     [] {});
    return std::nullopt;
  } catch (const Error& error) {
    return error.what();
  }
}

// Runs the task on every rank. An error is returned as its message, since throwing it would disable the ranks for good.
// The other ranks do not learn of the error, so the task must not wait for them.
std::optional<std::string> Sleep::attempt_on_each(const std::function<void(ModelRunner&)>& task) {
  std::mutex mutex;
  std::optional<std::string> failure;
  stepper_.on_each_runner([&](ModelRunner& runner) {
    try {
      task(runner);
    } catch (const std::exception& error) {
      const std::scoped_lock lock(mutex);
      failure = error.what();
    }
  });
  return failure;
}

}  // namespace ampflash
