// The launch plan of attention: which kernel runs, and how the keys are split among blocks (flash-decoding). The plan
// depends only on shapes and on the optional bound Sequences::max_length, so a captured CUDA graph stays valid when the
// sequences' lengths change within that bound. launch.h describes how the work is divided.
#include "kernels/cuda/attention/attention.h"

#include <algorithm>
#include <bit>
#include <numbers>
#include <utility>

#include "kernels/attention_mask.h"
#include "kernels/cuda/attention/launch.h"

namespace ampflash::cuda {
namespace flash {
namespace {

constexpr int kVectorBytes = 16;
constexpr int kMaxGridHeight = 65535;
// In decoding, drafting and verifying, each sequence has at most kShortRows query rows, and typically kTypicalRows.
constexpr int kShortRows = kMaxTreeRows;
constexpr int kTypicalRows = 16;
// In the last, partly filled wave of blocks, keys are assigned to the splits round-robin in runs of this many. Such
// long runs leave most splits of a short context without keys, which keeps their merge cheap.
constexpr int kLastWaveRunKeys = 8 * kKeyTile;
// The longest sliding window for which divide_window() gives each key split one contiguous part of the window. With a
// longer window, most contexts would fill only its first parts, and the other splits would get no keys.
constexpr int kLongestDividedWindow = 1024;
// Workspace bytes for each SM: the partial results of four blocks of the largest kernel. Each block writes 64 query
// vectors x 512 dimensions x 2 bytes, plus a float for each vector, which rounds up to 65 KiB.
constexpr size_t kWorkspacePerMultiprocessor = size_t{4} * 65 * 1024;

int group_size(const AttentionArgs& args) { return args.heads / args.kv_heads; }

// Keys are assigned to the flash-decoding splits round-robin, in runs of this many. With longer runs, fewer splits of a
// short context get any keys, and so fewer write partial results. That matters most where those results are large: with
// a large GQA group or head size.
int run_keys(const AttentionArgs& args) {
  if (group_size(args) < 4) return kKeyTile;
  return args.row_invariant && args.head_dim > 256 ? 4 * kKeyTile : 2 * kKeyTile;
}

// The most runs of keys that the sliding windows of kTypicalRows consecutive rows can overlap.
int64_t window_runs(const AttentionArgs& args, int run_keys) {
  return ceil_div<int64_t>(int64_t{args.window_left} + kTypicalRows, run_keys) + 1;
}

// With a sliding window, reduces `splits` as far as possible without giving the busiest split more keys.
int fit_to_window(const Launch& launch, int splits) {
  if (launch.args.window_left < 0) return splits;
  const int64_t runs = window_runs(launch.args, launch.run_keys);
  return static_cast<int>(ceil_div(runs, ceil_div<int64_t>(runs, splits)));
}

// The number of key splits when a row's result must not depend on the batch. It is chosen so that a single sequence
// occupies every SM. A sliding window has too few keys to gain from more than one block on each SM.
int invariant_splits(const AttentionArgs& args, const Kernel& kernel, int multiprocessors) {
  const int typical_tiles = ceil_div(kTypicalRows * group_size(args), kernel.tile_pairs);
  // At head size 256, plan for a single query tile, as a round with few rows has. Planning for `typical_tiles` would
  // give such a round only one block on each SM, which is too few to hide memory latency.
  const int tiles = args.head_dim == 256 ? 1 : typical_tiles;
  const int resident_blocks = args.window_left < 0 ? std::max(1, kernel.resident_blocks / tiles) : 1;
  return std::max(1, multiprocessors * resident_blocks / args.kv_heads);
}

// A wave is as many blocks as the GPU runs at once. Returns a small number of key splits for which `tiles` x splits
// blocks nearly fill a whole number of waves. Returns 1 if `tiles` blocks already make two waves.
int balanced_splits(int64_t tiles, const Kernel& kernel, int multiprocessors) {
  const int64_t wave = int64_t{multiprocessors} * kernel.resident_blocks;
  if (tiles >= 2 * wave) return 1;
  if (wave / tiles * tiles * 100 >= wave * 80) return static_cast<int>(wave / tiles);
  const auto fullness = [&](int splits) {
    return static_cast<double>(tiles * splits) / static_cast<double>(round_up(tiles * splits, wave));
  };
  int best = 1;
  for (int splits = 2; tiles * splits <= 4 * wave; ++splits) {
    if (fullness(splits) > 1.15 * fullness(best)) best = splits;
  }
  return best;
}

template <typename Strided>
ByteStrides in_bytes(const Strided& tensor, int64_t bytes) {
  for (const int64_t stride : {tensor.page_stride * bytes, tensor.token_stride * bytes}) {
    if (!std::in_range<uint32_t>(stride)) {
      throw InvalidRequest(
          concat("the cache has a stride of ", stride, " bytes; pages and tokens must be under 4 GiB apart"));
    }
  }
  return {reinterpret_cast<const char*>(tensor.data), tensor.head_stride * bytes,
          static_cast<uint32_t>(tensor.page_stride * bytes), static_cast<uint32_t>(tensor.token_stride * bytes)};
}

Launch describe(const AttentionArgs& args, const Kernel& kernel, RowRange rows) {
  const PagedCache& cache = args.cache;
  const int bytes = element_bytes(cache.codec);
  const int key_dims = cache.compact_keys ? kCompactKeyDims : args.head_dim;
  // The kernel decodes fp8 keys 256 times too small, so multiply the softmax scale by 256.
  const float scale = args.scale * (cache.codec == CacheCodec::kFp8 ? 256.0F : 1.0F);
  const bool capped = args.soft_cap > 0;
  return {
      .args = args,
      .rows = rows,
      .group = Divisor(group_size(args)),
      .page_tokens = Divisor(cache.table.page_tokens),
      .tile_pairs = kernel.tile_pairs,
      .slots_per_sequence = Divisor(ceil_div(rows.most * group_size(args), kernel.tile_pairs)),
      .run_keys = run_keys(args),
      .keys = {in_bytes(cache.k, bytes), in_bytes(cache.k_scales, sizeof(float)), head_bytes(cache.codec, key_dims)},
      .values = {in_bytes(cache.v, bytes), in_bytes(cache.v_scales, sizeof(float)),
                 head_bytes(cache.codec, args.head_dim)},
      .cap_factor = capped ? scale / args.soft_cap : 0,
      .score_factor = (capped ? args.soft_cap : scale) * std::numbers::log2e_v<float>};
}

int choose_splits(const Launch& launch, const Kernel& kernel, int slots, int multiprocessors) {
  const AttentionArgs& args = launch.args;
  if (args.key_splits > 0) return args.key_splits;
  // In a batch with a prefill, the decoding sequences get a launch of their own, in which many slots (query tiles) are
  // idle. If this is that launch, estimate one busy slot for each sequence.
  const int busy_slots = launch.rows.most < args.sequences.max_rows ? args.sequences.count : slots;
  const int wanted = args.row_invariant ? invariant_splits(args, kernel, multiprocessors)
                                        : balanced_splits(int64_t{busy_slots} * args.kv_heads, kernel, multiprocessors);
  // The merge kernel reads kMergedAtOnce (32) splits in each round trip to memory. Round a larger number of splits
  // down to a multiple of 8, so that the last round trip reads at least 8.
  return fit_to_window(launch, wanted > kMergedAtOnce ? wanted / 8 * 8 : wanted);
}

// Returns how many query tiles fall in the last, partly filled wave of blocks. The caller splits those tiles' keys, to
// use the SMs that would be idle. Returns 0 if the number of splits is fixed (by batch invariance or args.key_splits),
// or if splitting would not help (with a sliding window, or if several blocks share an SM).
int last_wave_slots(const Launch& launch, const Kernel& kernel, int slots, int multiprocessors) {
  const AttentionArgs& args = launch.args;
  if (args.row_invariant || args.key_splits > 0 || args.window_left >= 0 || kernel.resident_blocks > 1) return 0;
  const int64_t full_waves = int64_t{slots} * args.kv_heads / multiprocessors;
  return slots - static_cast<int>(full_waves * multiprocessors / args.kv_heads);
}

// Lays out the key splits' partial results in the workspace. Returns how many of the `slots` query tiles fit at once.
int place_partials(Launch& launch, int slots, std::span<std::byte> workspace) {
  const AttentionArgs& args = launch.args;
  const int pairs = std::min(launch.tile_pairs, launch.rows.most * launch.group.value());
  const size_t per_slot = static_cast<size_t>(args.kv_heads) * pairs * launch.splits;
  const int dims = round_up(args.head_dim, Partials::kGroupDims);
  const size_t output_bytes = per_slot * dims * sizeof(uint16_t);
  const size_t slot_bytes = output_bytes + per_slot * sizeof(float);
  if (slot_bytes > workspace.size()) {
    throw InvalidRequest(concat(launch.splits, " key splits need a workspace of ", slot_bytes, " bytes, not ",
                                workspace.size(), "; ask for fewer"));
  }
  const size_t fitting = std::min<size_t>(slots, workspace.size() / slot_bytes);
  launch.partials = {reinterpret_cast<uint16_t*>(workspace.data()),
                     reinterpret_cast<float*>(workspace.data() + fitting * output_bytes), pairs, dims};
  return static_cast<int>(fitting);
}

void check_aligned(const char* name, const void* data, int bytes, std::initializer_list<int64_t> strides) {
  auto bits = reinterpret_cast<uintptr_t>(data);
  for (const int64_t stride : strides) bits |= static_cast<uintptr_t>(stride * bytes);
  if (bits % kVectorBytes != 0) {
    throw InvalidRequest(concat("every head of ", name, " must start at a multiple of ", kVectorBytes, " bytes"));
  }
}

void check_alignment(const AttentionArgs& args) {
  const PagedTensor& k = args.cache.k;
  const PagedTensor& v = args.cache.v;
  const int bytes = element_bytes(args.cache.codec);
  check_aligned("the queries", args.q, 2, {args.q_row_stride, args.q_head_stride});
  check_aligned("the output", args.out, 2, {args.out_row_stride, args.out_head_stride});
  check_aligned("the keys", k.data, bytes, {k.page_stride, k.token_stride, k.head_stride});
  check_aligned("the values", v.data, bytes, {v.page_stride, v.token_stride, v.head_stride});
}

Kernel select_kernel(const AttentionArgs& args, int rows) {
  const int pairs = (args.row_invariant ? kTypicalRows : rows) * group_size(args);
  switch (args.cache.codec) {
    case CacheCodec::kInt8:
      return int8_kernel(args, pairs);
    case CacheCodec::kFp8:
      return fp8_kernel(args, pairs);
    case CacheCodec::kInt4:
      return int4_kernel(args, pairs);
    case CacheCodec::kHalf:
      break;
  }
  return args.type == HalfType::kBf16 ? bf16_kernel(args, pairs) : fp16_kernel(args, pairs);
}

// Whether the attention kernel merges its own key splits, which needs all its blocks resident at once.
bool merges_in_place(const Launch& launch, const Kernel& kernel, int slots, int multiprocessors) {
  const int64_t blocks = int64_t{slots} * launch.args.kv_heads * launch.splits;
  return launch.merges_in_order && launch.splits > 1 && blocks <= int64_t{multiprocessors} * kernel.resident_blocks &&
         card_attribute(cudaDevAttrCooperativeLaunch) != 0;
}

// Chooses the key splits for batch-invariant attention in a sliding window, and returns their number. Each split gets
// one contiguous run of keys, so a short context uses few splits. The runs are lengthened until the splits are few
// enough for the kernel to merge them itself. For that, there may be at most kMergedInPlace, and all of one
// sequence's blocks must be resident at once.
int divide_window(Launch& launch, const Kernel& kernel, int multiprocessors) {
  const int most = std::clamp(multiprocessors * kernel.resident_blocks / launch.args.kv_heads, 2, kMergedInPlace);
  while (window_runs(launch.args, launch.run_keys) > most) launch.run_keys *= 2;
  return static_cast<int>(window_runs(launch.args, launch.run_keys));
}

// Runs attention for slots (query tiles) `begin` to `end` - 1. Takes several launches if their partial results do not
// fit the workspace at once.
void start_slots(Launch launch, const Kernel& kernel, int begin, int end, int splits, std::span<std::byte> workspace,
                 const Queue& queue) {
  launch.splits = splits;
  launch.run_shift = std::countr_zero(static_cast<uint32_t>(launch.run_keys));
  launch.round_keys = Divisor(splits * launch.run_keys);
  const bool in_place = merges_in_place(launch, kernel, end - begin, queue.multiprocessors);
  if (in_place) {
    const size_t arrival_bytes =
        sizeof(uint64_t) * kMergedInPlace * kMergedInPlace * (end - begin) * launch.args.kv_heads;
    launch.arrivals = reinterpret_cast<uint64_t*>(workspace.data());
    workspace = workspace.subspan(std::min(arrival_bytes, workspace.size()));
  }
  const int at_once = splits > 1 ? place_partials(launch, end - begin, workspace) : end - begin;
  while (end > begin) {
    launch.last_slot = end - 1;
    const int slots = std::min({end - begin, at_once, kMaxGridHeight});
    kernel.start(launch, dim3(launch.args.kv_heads, slots, splits), {queue.stream, queue.multiprocessors, in_place});
    if (splits > 1 && !in_place) merge_splits(launch, slots, queue);
    end -= slots;
  }
}

// Plans and launches `kernel` for the sequences whose number of rows is within `rows`.
void attend(const AttentionArgs& args, const Kernel& kernel, RowRange rows, std::span<std::byte> workspace,
            const Queue& queue) {
  Launch launch = describe(args, kernel, rows);
  const Sequences& sequences = args.sequences;
  const int64_t even_slots = int64_t{sequences.count} * launch.slots_per_sequence.value();
  const int64_t packed_slots = int64_t{sequences.total_rows} * group_size(args) / kernel.tile_pairs + sequences.count;
  launch.packed = packed_slots < even_slots;
  const auto slots = static_cast<int>(std::min(even_slots, packed_slots));
  const bool divides_window = args.row_invariant && kernel.can_merge && args.key_splits == 0 && args.window_left >= 0 &&
                              args.window_left < kLongestDividedWindow;
  int splits = divides_window ? divide_window(launch, kernel, queue.multiprocessors)
                              : choose_splits(launch, kernel, slots, queue.multiprocessors);
  launch.merges_in_order = kernel.can_merge && splits <= kMergedInPlace;
  // Drop the key splits that lie past the longest sequence. They would add only zeros, so the result is identical.
  if (sequences.max_length > 0) splits = std::min(splits, ceil_div(sequences.max_length, launch.run_keys));
  const int last_slots = splits == 1 ? last_wave_slots(launch, kernel, slots, queue.multiprocessors) : 0;
  const int last_splits =
      last_slots > 0 ? balanced_splits(int64_t{last_slots} * args.kv_heads, kernel, queue.multiprocessors) : 1;
  if (last_splits == 1) {
    start_slots(launch, kernel, 0, slots, splits, workspace, queue);
    return;
  }
  start_slots(launch, kernel, last_slots, slots, 1, workspace, queue);
  launch.run_keys = kLastWaveRunKeys;
  start_slots(launch, kernel, 0, last_slots, last_splits, workspace, queue);
}

}  // namespace
}  // namespace flash

size_t attention_workspace_bytes(int multiprocessors) { return flash::kWorkspacePerMultiprocessor * multiprocessors; }

void attention(const AttentionArgs& args, std::span<std::byte> workspace, const Queue& queue) {
  check_supported(args);
  flash::check_alignment(args);
  const Sequences& sequences = args.sequences;
  if (sequences.count <= 0 || sequences.total_rows <= 0 || sequences.max_rows <= 0) return;
  flash::RowRange rows{1, sequences.max_rows};
  // A prefill has enough query tiles to fill the GPU without key splits. A decoding sequence has few, and without
  // splits its long context would be read by a few SMs. So in a mixed batch, the sequences with few rows get a launch
  // of their own.
  if (sequences.count > 1 && sequences.max_rows > flash::kShortRows && !args.row_invariant) {
    flash::attend(args, flash::select_kernel(args, 1), {1, flash::kShortRows}, workspace, queue);
    rows.least = flash::kShortRows + 1;
  }
  flash::attend(args, flash::select_kernel(args, rows.most), rows, workspace, queue);
}

}  // namespace ampflash::cuda
