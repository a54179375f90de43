#include "cache/memory_plan.h"

#include <algorithm>
#include <iomanip>
#include <limits>
#include <ranges>

#include "core/errors.h"

namespace ampflash {
namespace {

constexpr int64_t kMiB = 1 << 20;
// Kept free for NCCL's kernels and buffers when there are several cards.
constexpr int64_t kLinkBytes = 384 * kMiB;
// The KV cache's default size when the model runs on the CPU, where other programs need the rest of the memory.
constexpr int64_t kHostCacheBytes = 4096 * kMiB;
constexpr int kShortestContext = 256;

struct Budget {
  int64_t bytes;
  std::string reason;
};

Budget budget_of(const Device& device, int64_t reserved, const MemoryOptions& options) {
  // --gpu-memory-utilization and --gpu-memory-limit must also cover the CUDA context, so its size is subtracted from
  // both. `device.free_bytes` already excludes it.
  const int64_t context = device.is_host ? 0 : kContextBytes;
  const auto share = static_cast<int64_t>(options.utilization * static_cast<double>(device.total_bytes));
  // The margin for other programs is at most the part of the card that --gpu-memory-utilization excludes. A utilization
  // of 1 thus leaves no margin.
  const int64_t spare = std::min(device.spare_bytes, device.total_bytes - share);
  const std::string kept =
      spare > 0 ? concat(", of which ", spell_bytes(spare),
                         " is left for the desktop and other programs unless --gpu-memory-utilization is 1")
                : "";
  std::vector<Budget> bounds{{(device.free_bytes - spare) / device.ranks,
                              concat(device.name, " has ", spell_bytes(device.free_bytes), " free", kept)}};
  if (!device.is_host) {
    bounds.push_back({(share - context) / device.ranks, concat("--gpu-memory-utilization is ", options.utilization,
                                                               " of ", spell_bytes(device.total_bytes))});
  }
  if (options.limit_bytes > 0) {
    bounds.push_back(
        {options.limit_bytes - context, concat("--gpu-memory-limit is ", spell_bytes(options.limit_bytes))});
  }
  Budget budget = std::ranges::min(bounds, {}, &Budget::bytes);
  budget.bytes = std::max<int64_t>(0, budget.bytes - reserved);
  return budget;
}

int64_t blocks_for(int length, const MemoryNeeds& needs, const CacheLayout& layout) {
  return layout.peak_blocks(length + needs.lookahead, std::max(needs.step_rows, needs.lookahead));
}

int longest_sequence(int64_t blocks, const MemoryNeeds& needs, const CacheLayout& layout) {
  const auto lengths = std::views::iota(1, 1 << 30);
  const auto fits = [&](int length) { return blocks_for(length, needs, layout) <= blocks; };
  return static_cast<int>(std::ranges::partition_point(lengths, fits) - lengths.begin());
}

}  // namespace

std::string spell_bytes(int64_t bytes) {
  const double mebibytes = static_cast<double>(bytes) / kMiB;
  return mebibytes < 1024 ? concat(std::fixed, std::setprecision(1), mebibytes, " MiB")
                          : concat(std::fixed, std::setprecision(2), mebibytes / 1024, " GiB");
}

int64_t MemoryPlan::round_bytes(int context) const {
  int64_t bytes = round_weight_bytes + state.matrix_bytes;
  for (const CacheGroup& group : groups) bytes += group.token_bytes * group.visible_tokens(context);
  return bytes;
}

MemoryPlan plan_memory(const std::vector<Device>& devices, const MemoryOptions& options, const MemoryNeeds& needs,
                       const CacheLayout& layout) {
  const int64_t reserved = devices[0].is_host ? 0 : kDriverGrowthBytes + (devices.size() > 1 ? kLinkBytes : 0);
  std::vector<Budget> budgets;
  budgets.reserve(devices.size());
  for (const Device& device : devices) budgets.push_back(budget_of(device, reserved, options));
  const Budget budget = std::ranges::min(budgets, {}, &Budget::bytes);
  const int64_t left = budget.bytes - needs.weight_bytes - needs.activation_bytes;
  const int required =
      options.max_model_len > 0 ? options.max_model_len : std::min(kShortestContext, needs.max_positions);
  const int64_t required_bytes = blocks_for(required, needs, layout) * layout.block_bytes();

  int64_t cache_bytes = left;
  if (options.cache_bytes > 0) {
    cache_bytes = options.cache_bytes;
  } else if (devices[0].is_host) {
    cache_bytes = std::min(left, std::max(kHostCacheBytes / devices[0].ranks, required_bytes));
  }
  const int64_t blocks = std::max<int64_t>(0, cache_bytes) / layout.block_bytes();
  const int longest = longest_sequence(blocks, needs, layout);

  if (cache_bytes > left || (longest < required && options.cache_bytes == 0)) {
    const bool shorter_fits = cache_bytes <= left && longest >= kShortestContext;
    throw OutOfMemory(concat("too little memory: each rank needs ", spell_bytes(needs.weight_bytes), " for weights, ",
                             spell_bytes(needs.activation_bytes), " for activations and ",
                             options.cache_bytes > 0
                                 ? spell_bytes(cache_bytes) + " for --kv-cache-memory-bytes"
                                 : concat(spell_bytes(required_bytes), " for ", required, " tokens"),
                             ", but can use ", spell_bytes(budget.bytes), " because ", budget.reason, ". ",
                             shorter_fits ? concat("Set --max-model-len to ", longest, " or less, or leave it out")
                                          : "Give it more memory, raise --tensor-parallel-size, lower "
                                            "--max-num-batched-tokens, or use a smaller model"));
  }
  if (longest < required) {
    throw Error(concat("--kv-cache-memory-bytes is ", cache_bytes, ", but ", required, " tokens need ", required_bytes,
                       " bytes; raise it, or lower --max-model-len to ", longest));
  }

  MemoryPlan plan{.budget_bytes = budget.bytes,
                  .weight_bytes = needs.weight_bytes,
                  .activation_bytes = needs.activation_bytes,
                  .max_model_len = options.max_model_len > 0 ? required : std::min(longest, needs.max_positions),
                  .max_running = needs.max_running,
                  .state_bytes = layout.state().blocks * layout.block_bytes(),
                  .groups = {layout.groups().begin(), layout.groups().end()},
                  .state = layout.state()};
  // Cap the cache at max_running + 1 sequences of full length, so that a small model does not take a whole large card.
  // Each sequence also gets room for two recurrent states in the prefix cache: at its prompt's end and its reply's end.
  const int64_t sequence_blocks = blocks_for(plan.max_model_len, needs, layout);
  const int64_t saved_blocks = int64_t{2} * layout.state().blocks;
  plan.blocks = static_cast<int>(std::min(blocks, (needs.max_running + 1) * (sequence_blocks + saved_blocks)));
  plan.cache_bytes = plan.blocks * layout.block_bytes();
  int ranks = 0;
  for (const Device& device : devices) ranks += device.ranks;
  plan.host_blocks = static_cast<int>(
      std::min<int64_t>(options.host_cache_bytes / ranks / layout.block_bytes(), std::numeric_limits<int>::max()));
  plan.prefix_caching = options.prefix_caching;
  plan.cache_tokens = longest_sequence(plan.blocks, needs, layout);
  plan.concurrency = static_cast<double>(plan.blocks) / static_cast<double>(sequence_blocks);
  plan.short_concurrency =
      static_cast<int>(plan.blocks / blocks_for(std::min(kShortestContext, plan.max_model_len), needs, layout));
  return plan;
}

}  // namespace ampflash
