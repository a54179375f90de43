// Memory is planned once, before anything is loaded, so that an engine that starts cannot run out of memory later.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "backend/devices.h"
#include "cache/layout.h"

namespace ampflash {

// Kept free on each card for what the driver allocates after start-up: kernels, graphs and its own page tables.
inline constexpr int64_t kDriverGrowthBytes = 256 << 20;

// A size as error messages give it, such as "12.5 MiB" or "1.50 GiB".
std::string spell_bytes(int64_t bytes);

struct MemoryOptions {
  int max_model_len = 0;  // 0: the longest that fits
  double utilization = 1;
  int64_t limit_bytes = 0;  // for each rank; 0: none
  int64_t cache_bytes = 0;  // the KV cache's size on each rank; 0: all the memory that is left
  bool prefix_caching = true;
  int64_t host_cache_bytes = 0;  // host memory for KV cache pages moved off the cards, for all ranks together
};

// Byte counts are for one rank, here and in MemoryPlan.
struct MemoryNeeds {
  int64_t weight_bytes = 0;
  int64_t activation_bytes = 0;
  int max_positions = 0;
  int max_running = 0;
  int lookahead = 0;  // how many KV cache positions speculative decoding may write past a sequence's end
  int step_rows = 0;  // the KV cache must always have room for a prefill chunk of this many tokens
};

struct MemoryPlan {
  int64_t budget_bytes = 0;
  int64_t weight_bytes = 0;
  int64_t activation_bytes = 0;
  int64_t cache_bytes = 0;
  int64_t host_weight_bytes = 0;  // the vision tower's matrices, if they stay in host memory
  int max_chunk = 0;
  int blocks = 0;
  int host_blocks = 0;  // the limit on KV cache blocks in host memory, which are allocated only when needed
  bool prefix_caching = false;
  int cache_tokens = 0;  // the longest sequence that the cache could hold
  int max_model_len = 0;
  int max_running = 0;
  double concurrency = 0;     // how many sequences of max_model_len tokens fit in the cache at once
  int short_concurrency = 0;  // how many very short sequences fit; each still needs a whole recurrent state
  int64_t state_bytes = 0;    // the cache memory that one sequence's recurrent state takes
  int64_t round_weight_bytes = 0;
  std::vector<CacheGroup> groups;
  StateLayout state;

  // The bytes of weights, KV cache and state that one decoding round reads, for one sequence of `context` tokens.
  [[nodiscard]] int64_t round_bytes(int context) const;
};

// If the model does not fit, throws a message with the sizes and the flags that would help.
MemoryPlan plan_memory(const std::vector<Device>& devices, const MemoryOptions& options, const MemoryNeeds& needs,
                       const CacheLayout& layout);

}  // namespace ampflash
