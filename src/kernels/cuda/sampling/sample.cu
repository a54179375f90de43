// Sampling in two kernels. summarise_kernel uses the whole GPU to soft-cap the logits and to record the maximum and the
// sum of exponentials of each segment of 128. In choose_kernel, each block takes one row, and uses those summaries to
// skip segments that cannot hold the sampled token: under top-k or greedy decoding, nearly all of them.
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/sampling/selection.cuh"
#include "kernels/cuda/vectors.cuh"

namespace ampflash::cuda {
namespace {

constexpr int kLaneTokens = 4;
constexpr int kSegmentTokens = kLaneTokens * kWarpSize;
constexpr int kSummaryWarps = 8;
constexpr int kChoiceThreads = 1024;
constexpr int kThreadSegments = kMaxVocabSize / kSegmentTokens / kChoiceThreads;

struct alignas(16) Summary {
  float highest;
  float highest_allowed;
  float total;  // the sum of exp(logit - highest)
};

// The four logits that one lane holds of a 128-token segment of the vocabulary.
using Quad = Pack<float, kLaneTokens>;

__host__ __device__ int segment_count(int vocab_size) { return ceil_div(vocab_size, kSegmentTokens); }

// The range of 128-token segments that a row samples from: the whole vocabulary, or this rank's shard.
struct Segments {
  __device__ Segments(const SampleArgs& args, int row) {
    const TokenRange tokens = args.tokens(row);
    first = tokens.first / kSegmentTokens;
    end = segment_count(tokens.end);
  }

  [[nodiscard]] __device__ bool hold(int segment) const { return segment >= first && segment < end; }

  int first;
  int end;
};

__device__ const uint32_t* mask_of(const SampleArgs& args, int row) {
  const int mask = args.settings[row].mask;
  return mask == kNoMask ? nullptr : args.masks + int64_t{mask} * mask_words(args.vocab_size);
}

// One bit for each of the four tokens from `first` on, set if the token is in the vocabulary and the mask allows it.
__device__ uint32_t allowed_bits(const uint32_t* mask, TokenId first, int vocab_size) {
  if (first >= vocab_size) return 0;
  const uint32_t existing = (1U << min(kLaneTokens, vocab_size - first)) - 1;
  return mask == nullptr ? existing : mask[first / 32] >> (first % 32) & existing;
}

// The first of this lane's four tokens in `segment`.
__device__ TokenId first_token(int segment) {
  return segment * kSegmentTokens + static_cast<int>(threadIdx.x % kWarpSize) * kLaneTokens;
}

// The highest of the warp's 128 logits, counting only those whose bit is set in their lane's `allowed`.
__device__ float highest_of(const Quad& logits, uint32_t allowed) {
  float highest = -INFINITY;
#pragma unroll
  for (int i = 0; i < kLaneTokens; ++i) {
    if ((allowed >> i & 1U) != 0) highest = max(highest, logits.at[i]);
  }
  return warp_reduce(highest, Max{});
}

__global__ void summarise_kernel(SampleArgs args, Summary* summaries) {
  const int row = static_cast<int>(blockIdx.y);
  const int segment = static_cast<int>(blockIdx.x * kSummaryWarps + threadIdx.x / kWarpSize);
  const int segments = segment_count(args.vocab_size);
  if (!Segments(args, row).hold(segment)) return;
  const TokenId first = first_token(segment);
  auto logits = load_as<Quad>(args.logit(row, first));
#pragma unroll
  for (int i = 0; i < kLaneTokens; ++i) {
    logits.at[i] = first + i < args.vocab_size ? scale_and_cap(logits.at[i], args.scale, args.cap) : -INFINITY;
  }
  store_as(args.logit(row, first), logits);
  Summary summary{highest_of(logits, ~0U), highest_of(logits, allowed_bits(mask_of(args, row), first, args.vocab_size)),
                  0};
#pragma unroll
  for (const float logit : logits.at) summary.total += __expf(logit - summary.highest);
  summary.total = warp_reduce(summary.total, Sum{});
  if (threadIdx.x % kWarpSize == 0) summaries[row * segments + segment] = summary;
}

// Iterates over the tokens that a row may sample; with `masked`, only those that its token mask allows. The vocabulary
// is cut into segments of 128 tokens, and each thread holds the maximum logit of a few segments. Adjacent segments go
// to different warps, because likely tokens often have nearby ids.
class Candidates {
 public:
  __device__ Candidates(const SampleArgs& args, const Summary* summaries, bool masked)
      : args_(args), mask_(masked ? mask_of(args, static_cast<int>(blockIdx.x)) : nullptr) {
    const Segments segments(args, static_cast<int>(blockIdx.x));
#pragma unroll
    for (int i = 0; i < kThreadSegments; ++i) {
      const int segment = segment_of(i, static_cast<int>(threadIdx.x % kWarpSize));
      highest_[i] = !segments.hold(segment) ? NAN
                    : masked                ? summaries[segment].highest_allowed
                                            : summaries[segment].highest;
    }
  }

  // Visits the highest logit of each segment.
  [[nodiscard]] __device__ auto peaks() const {
    return [this](const auto& callback) {
#pragma unroll
      for (const float highest : highest_) {
        if (highest > -INFINITY) callback(highest, 0);
      }
    };
  }

  // Visits every token whose logit is at least `floor`.
  [[nodiscard]] __device__ auto from(float floor) const {
    return [this, floor](const auto& callback) {
#pragma unroll
      for (int i = 0; i < kThreadSegments; ++i) {
        for (uint32_t live = __ballot_sync(kAllLanes, highest_[i] >= floor ? 1 : 0); live != 0; live &= live - 1) {
          visit_segment(segment_of(i, __ffs(static_cast<int>(live)) - 1), floor, callback);
        }
      }
    };
  }

  [[nodiscard]] __device__ float highest() const {
    float highest = -INFINITY;
    peaks()([&](float value, TokenId) { highest = max(highest, value); });
    return block_reduce(highest, Max{}, -INFINITY);
  }

 private:
  __device__ static int segment_of(int index, int lane) {
    return index * kChoiceThreads + lane * (kChoiceThreads / kWarpSize) + static_cast<int>(threadIdx.x / kWarpSize);
  }

  template <typename Callback>
  __device__ void visit_segment(int segment, float floor, const Callback& callback) const {
    const TokenId first = first_token(segment);
    const auto logits = load_as<Quad>(args_.logit(static_cast<int>(blockIdx.x), first));
    const uint32_t allowed = allowed_bits(mask_, first, args_.vocab_size);
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      if ((allowed >> i & 1U) != 0 && logits.at[i] >= floor) callback(logits.at[i], first + i);
    }
  }

  const SampleArgs& args_;
  const uint32_t* mask_;
  float highest_[kThreadSegments];
};

// The lowest logit that min-p and top-k keep. It is at most kNoiseSpan * temperature below `highest`, since the Gumbel
// noise can never make a lower logit win.
__device__ float lowest_likely(const Candidates& candidates, const SamplingRow& settings, float highest) {
  float floor = highest + settings.temperature * max(-kNoiseSpan, logf(settings.min_p));
  if (settings.top_k > 0) {
    // The k-th highest of the segments' maxima is a cheap lower bound on the k-th highest logit. With it, the exact
    // search that follows skips most tokens.
    floor = max(floor, kth_highest(candidates.peaks(), settings.top_k));
    floor = max(floor, kth_highest(candidates.from(floor), settings.top_k));
  }
  return floor;
}

// The lowest logit that min-p, top-k and top-p keep.
__device__ float lowest_kept(const Candidates& candidates, const SamplingRow& settings, float highest) {
  float floor = lowest_likely(candidates, settings, highest);
  if (settings.top_p < 1) {
    const auto mass = [&](float logit) { return __expf((logit - highest) / settings.temperature); };
    float total = 0;
    candidates.from(floor)([&](float logit, TokenId) { total += mass(logit); });
    constexpr float kWhole = 0x1p31F;
    const float unit = kWhole / block_reduce(total, Sum{}, 0.0F);
    const auto weight = [&](float logit) { return __float2uint_rn(mass(logit) * unit); };
    floor = max(floor, cut_at(candidates.from(floor), weight, max(1U, __float2uint_ru(settings.top_p * kWhole))));
  }
  return floor;
}

__device__ Ranked noisy_rank(const SamplingRow& settings, float highest, float logit, TokenId token) {
  if (settings.temperature == 0) return rank(logit, token);
  return rank((logit - highest) / settings.temperature + gumbel_noise(settings.seed, settings.position, token), token);
}

__device__ TokenId choose(const Candidates& candidates, const SamplingRow& settings) {
  const float highest = candidates.highest();
  const float floor = settings.temperature == 0 ? highest : lowest_kept(candidates, settings, highest);
  return token_of(best_of(candidates.from(floor),
                          [&](float logit, TokenId token) { return noisy_rank(settings, highest, logit, token); }));
}

__device__ void report(Sampled& out, const SampleArgs& args, const Summary* summaries, int top_count) {
  const Candidates all(args, summaries, false);
  const float highest = all.highest();
  float total = 0;
  const Segments segments(args, static_cast<int>(blockIdx.x));
  for (int segment = segments.first + static_cast<int>(threadIdx.x); segment < segments.end;
       segment += kChoiceThreads) {
    total += summaries[segment].total * __expf(summaries[segment].highest - highest);
  }
  total = block_reduce(total, Sum{}, 0.0F);
  if (threadIdx.x == 0) out.log_total = highest + logf(total);
  if (top_count == 0) return;

  const auto contenders = all.from(kth_highest(all.peaks(), top_count));
  Ranked previous = ~Ranked{0};
  for (int place = 0; place < top_count; ++place) {
    previous = best_of(
        contenders, [&](float logit, TokenId token) { return rank(logit, token) < previous ? rank(logit, token) : 0; });
    if (threadIdx.x == 0) {
      out.top_ids[place] = token_of(previous);
      out.top_logits[place] = from_ordered_bits(previous >> 32);
    }
  }
}

// Applies biases and penalties to the row's logits in place, then recomputes each segment's highest allowed logit.
__device__ void penalise(const SampleArgs& args, int row, Summary* summaries) {
  const TokenRange tokens = args.tokens(row);
  __syncthreads();
  args.penalties(row).visit(static_cast<int>(threadIdx.x), kChoiceThreads,
                            [&](TokenId token, const Adjustment& adjustment) {
                              if (tokens.holds(token))
                                *args.logit(row, token) = adjustment.apply(*args.logit(row, token));
                            });
  __syncthreads();
  const uint32_t* mask = mask_of(args, row);
  const Segments segments(args, row);
  for (int segment = segments.first + static_cast<int>(threadIdx.x / kWarpSize); segment < segments.end;
       segment += kChoiceThreads / kWarpSize) {
    const TokenId first = first_token(segment);
    const float highest = highest_of(load_as<Quad>(args.logit(row, first)), allowed_bits(mask, first, args.vocab_size));
    if (threadIdx.x % kWarpSize == 0) summaries[segment].highest_allowed = highest;
  }
  __syncthreads();
}

// The token's logit as it was before `penalise`.
__device__ float reported_logit(const SampleArgs& args, int row, TokenId token) {
  const float logit = *args.logit(row, token);
  return args.settings[row].penalties.count > 0 ? args.penalties(row).of(token).undo(logit) : logit;
}

__device__ Shortlist::Entry shortlist_entry(const SampleArgs& args, int row, TokenId token) {
  const SamplingRow& settings = args.settings[row];
  return {token, reported_logit(args, row, token), *args.logit(row, token),
          gumbel_noise(settings.seed, settings.position, token)};
}

// For tensor parallelism: writes the top k tokens of this rank's vocabulary shard to `list`, sorted. Of several tokens
// that tie at the cutoff, only the one with the highest Gumbel noise can be sampled, so only that one is listed.
__device__ void shortlist_top_k(Shortlist& list, const Candidates& candidates, const SampleArgs& args, int row) {
  __shared__ Ranked above[kShortlistTokens];
  __shared__ int above_count;
  __shared__ int tie_count;
  const SamplingRow& settings = args.settings[row];
  const auto thread = static_cast<int>(threadIdx.x);
  if (thread == 0) above_count = tie_count = 0;
  // candidates.highest() includes a __syncthreads(), after which all threads see the zeroed counts.
  const float floor = lowest_likely(candidates, settings, candidates.highest());
  const Ranked best_tie = best_of(candidates.from(floor), [&](float logit, TokenId token) {
    if (logit > floor) {
      above[atomicAdd(&above_count, 1)] = rank(logit, token);
      return Ranked{0};
    }
    atomicAdd(&tie_count, 1);
    return rank(gumbel_noise(settings.seed, settings.position, token), token);
  });
  const int count = above_count + (tie_count > 0 ? 1 : 0);
  if (thread == 0) {
    list.count = count;
    list.last_ties = max(1, tie_count);
  }
  if (thread >= count) return;
  const bool is_tie = thread == above_count;
  int place = 0;
  for (int other = 0; other < above_count; ++other) place += is_tie || above[other] > above[thread] ? 1 : 0;
  list.entries[place] = shortlist_entry(args, row, token_of(is_tie ? best_tie : above[thread]));
}

// For tensor parallelism without top-k: writes the token that would be sampled from this rank's vocabulary shard to
// `list`. Min-p may reject that token once the other shards' logits are known. So fallbacks follow, each sampled from
// the tokens with higher logits than the previous entry.
__device__ void shortlist_winners(Shortlist& list, const Candidates& candidates, const SampleArgs& args, int row) {
  const SamplingRow& settings = args.settings[row];
  const float highest = candidates.highest();
  float floor = settings.temperature == 0 ? highest : lowest_likely(candidates, settings, highest);
  int count = 0;
  for (const int most = settings.shortlists_fallbacks() ? kShortlistTokens : 1; count < most; ++count) {
    const Ranked winner = best_of(candidates.from(floor), [&](float logit, TokenId token) {
      return count == 0 || logit > floor ? noisy_rank(settings, highest, logit, token) : Ranked{0};
    });
    if (winner == 0) break;
    if (threadIdx.x == 0) list.entries[count] = shortlist_entry(args, row, token_of(winner));
    floor = *args.logit(row, token_of(winner));
  }
  if (threadIdx.x != 0) return;
  list.count = count;
  list.last_ties = 1;
}

__global__ void __launch_bounds__(kChoiceThreads)
    choose_kernel(const __grid_constant__ SampleArgs args, Summary* summaries) {
  const int row = static_cast<int>(blockIdx.x);
  const SamplingRow& settings = args.settings[row];
  Shortlist* list = args.shortlist(row, args.shard);
  summaries += int64_t{row} * segment_count(args.vocab_size);
  report(list != nullptr ? list->summary : args.out[row], args, summaries, settings.top_count);
  if (settings.penalties.count > 0) penalise(args, row, summaries);
  const Candidates candidates(args, summaries, true);
  if (list != nullptr) {
    settings.shortlists_top_k() ? shortlist_top_k(*list, candidates, args, row)
                                : shortlist_winners(*list, candidates, args, row);
    return;
  }
  const TokenId token = choose(candidates, settings);
  if (threadIdx.x != 0) return;
  args.out[row].token = token;
  args.out[row].logit = reported_logit(args, row, token);
}

}  // namespace

size_t sample_workspace_bytes(int rows, int vocab_size) { return sizeof(Summary) * rows * segment_count(vocab_size); }

void sample(const SampleArgs& args, const Queue& queue) {
  auto* summaries = reinterpret_cast<Summary*>(queue.scratch.data());
  launch(summarise_kernel, dim3(ceil_div(segment_count(args.vocab_size), kSummaryWarps), args.rows),
         kSummaryWarps * kWarpSize, queue, args, summaries);
  launch(choose_kernel, dim3(args.rows), kChoiceThreads, queue, args, summaries);
}

}  // namespace ampflash::cuda
