// Sleep frees the cards' memory. Its addresses stay reserved, and waking puts the same contents back, so the models,
// the scheduler and the prefix cache need not know of it.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "backend/host_copy.h"
#include "runtime/stepper.h"

namespace ampflash {

// The engine could not fall asleep or wake up. It stays as it was, and the call may be repeated.
struct SleepError : Error {
  using Error::Error;
};

// vLLM's sleep levels. Unlike vLLM's, all of them keep the KV cache's contents.
enum class SleepLevel : uint8_t {
  kPaused,          // no memory is freed
  kWeightsOnHost,   // waking copies the weights back
  kWeightsDropped,  // waking loads the weights from their files again
};

// Bytes are for all ranks together.
struct SleepReport {
  SleepLevel level = SleepLevel::kPaused;
  int64_t freed_bytes = 0;    // of device memory
  int64_t host_bytes = 0;     // of host memory, which holds the device memory's contents until waking
  int64_t evicted_bytes = 0;  // of cached prefixes, for which the host had no room
};

// Puts the engine to sleep and wakes it. Call it between steps, and run no step while the engine is asleep. Requests
// may be in progress; they continue after waking.
class Sleep {
 public:
  explicit Sleep(Stepper& stepper) : stepper_(stepper) {}

  [[nodiscard]] bool is_asleep() const { return is_asleep_; }
  [[nodiscard]] bool has_device_memory() const { return saved_.empty(); }

  // Copies at most `host_bytes` to host memory. If not everything fits, the level becomes kWeightsDropped, and then
  // cached prefixes are evicted. Weights whose files have changed are never dropped, since they could not be reloaded.
  // If the engine is already asleep, the level can only rise.
  SleepReport fall_asleep(SleepLevel level, int64_t host_bytes);
  void wake_up();

 private:
  struct Saved {
    HostCopy weights;
    HostCopy rest;
  };

  void free_memory(SleepLevel level, int64_t host_bytes);
  void finish_device_work();
  void synchronize();
  void release_memory();
  void evict_down_to(int64_t blocks);
  void check_free_memory() const;
  void restore_memory();
  [[nodiscard]] std::optional<std::string> changed_file() const;
  std::optional<std::string> attempt_on_each(const std::function<void(ModelRunner&)>& task);

  Stepper& stepper_;
  bool is_asleep_ = false;
  SleepReport report_;
  std::vector<Saved> saved_;  // one for each rank; empty while the device memory is in place
  int64_t headroom_ = 0;      // the bytes that must be left free on each card after waking
};

}  // namespace ampflash
