// The cp.async pipeline of the attention kernel: when key and value tiles are fetched, and the barriers around that.
#pragma once

#include "kernels/cuda/attention/loader.cuh"

namespace ampflash::cuda::flash {

// A ring buffer of the numbers of the KV cache pages that a warp will read for the coming key tiles. Indexed by
// Step::index modulo kPageSteps.
inline constexpr int kPageSteps = 16;
using PageRing = int32_t[kPageSteps];

// Iterates over the key tiles (steps) and keeps the stages full. With a single stage, the next keys are fetched while
// the values are in use, and the next values while the keys are. A step then runs in this order:
//
// 1. Q.K. Then before_softmax() or after_receiving_scores() starts fetching the next step's keys.
// 2. The softmax. Then before_values() waits for this step's values.
// 3. P.V. Then advance() waits for the next step's keys, and starts fetching its values.
//
// An SM returns loads in order, so a plain load of a page number would wait for all the copies issued before it. Page
// numbers are therefore prefetched with cp.async too, half a PageRing at a time.
template <typename C>
class Pipeline {
 public:
  __device__ Pipeline(const Launch& launch, Seat<C> seat, const TileLoader<C>& loader, KeyRing<C>& keys,
                      ValueRing<C>& values, PageRing& pages, int sequence, Step first)
      : launch_(launch), seat_(seat), loader_(loader), keys_(keys), values_(values), pages_(pages), step_(first) {
    const auto [address, exists] = loader.find_page(sequence, first.ahead(launch, lane() % kPageSteps));
    first_page_ = exists ? *address : 0;
  }

  [[nodiscard]] __device__ Step step() const { return step_; }

  __device__ void fill() {
    const auto first_page_of = [&](Step step) {
      return __shfl_sync(kAllLanes, first_page_, static_cast<int>(step.index));
    };
    Step step = step_;
#pragma unroll
    for (int i = 0; i < kKeyLead; ++i) {
      const int page = first_page_of(step);
      loader_.fetch(keys_, launch_.keys, step, page);
      if constexpr (C::kValueStages > 1) {
        loader_.fetch(values_, launch_.values, step, page);
        step = step.next(launch_);
      }
      commit_copies();
    }
    fetch_ahead(step, first_page_of(step));
    if (lane() < kPageSteps) pages_[lane()] = first_page_;
  }

  // Waits for the first key tile, and also for the second if Q.K runs one tile ahead.
  __device__ void before_first_step() const {
    receive<0>();
    sync_block();
    if constexpr (C::kScoreLead > 0) {
      receive<1>();
      sync_block();
    }
  }

  // Called by the warp-specialized kernel at the start of each step. With a 4-bit cache, it waits for the tile two
  // steps ahead and expands it to int8. Q.K runs one tile ahead, and so will read that tile during the next step.
  __device__ void before_step() const {
    if constexpr (kExpandsEarly) receive<1 + C::kScoreLead>();
  }

  // The barrier between Q.K and the softmax. Like the one in before_values(), it also synchronises the warps that
  // exchange partial scores (exchange.cuh).
  __device__ void before_softmax() {
    if constexpr (C::kKeyStages == 1) {
      next_page_ = page_of(step_.next(launch_));
      sync_block();
    } else {
      sync_row_group();
    }
    if constexpr (!C::kLateKeyFetch) refill_single_key_stage();
  }

  __device__ void after_receiving_scores() {
    if constexpr (C::kLateKeyFetch) refill_single_key_stage();
  }

  // Waits until the P.V matmul may start. Returns the OR of `flag` over the warps that share this warp's queries, or
  // over the whole block if values have only one pipeline stage.
  __device__ bool before_values(bool flag) const {
    if constexpr (C::kValueStages == 1) {
      wait_copies<1>();
      return sync_named_any<C::kThreads>(0, flag);
    }
    if constexpr (C::kSlices > 1) return sync_named_any<kGroupThreads>(1 + seat_.row_group(), flag);
    return flag;
  }

  // Returns once the next step's keys have arrived and every warp has finished this step. This wait comes at the end of
  // the loop body, not the start, so that P.V's last mma instructions overlap the barrier.
  __device__ void advance() {
    const Step next = step_.next(launch_);
    Step fetched = next;
#pragma unroll
    for (int i = 1; i < C::kValueStages; ++i) fetched = fetched.next(launch_);
    const int page = page_of(fetched);
    if constexpr (!kExpandsEarly) receive<1 + C::kScoreLead>();
    step_ = next;
    sync_block();
    fetch_ahead(fetched, page);
  }

  // Calls `take_step` for every key tile. `take_step` must end by calling advance().
  template <typename Function>
  __device__ void walk(const QueryTile& shared_tile, Function take_step) {
    while (!loader_.is_past_the_end(step_)) {
      if (step_.index != 0) fetch_pages(shared_tile.sequence);
      do {
        take_step();
      } while (step_.index % kHalfRing != 0 && !loader_.is_past_the_end(step_));
    }
    // The last prefetches lie past the end of the keys and only write zeros, but must finish before the block exits.
    wait_copies<0>();
  }

  // One step for a warp that has no queries: it still does its share of the copies and joins the barriers.
  __device__ void only_load() {
    before_softmax();
    after_receiving_scores();
    before_values(false);
    advance();
  }

  __device__ void sync_row_group() const {
    if constexpr (C::kSlices > 1) sync_named<kGroupThreads>(1 + seat_.row_group());
  }

  // A barrier for the whole block. Different warps reach it from different call sites, which __syncthreads() forbids.
  static __device__ void sync_block() { sync_named<C::kBlockThreads>(0); }

 private:
  static constexpr int kGroupThreads = C::kSlices * kWarpSize;
  static constexpr int kKeyLead = std::max(1, C::kKeyStages - 1);
  // If true, 4-bit tiles are expanded to int8 in before_step(); otherwise in advance(), at the step's end. It is true
  // in the warp-specialized kernel, where the expansion then overlaps the Q.K that other warps compute.
  static constexpr bool kExpandsEarly = C::kPacked && C::kScoreLead > 0;
  static constexpr int kHalfRing = kPageSteps / 2;
  static_assert(2 * C::kValueStages - C::kScoreLead < kHalfRing, "a page number must land before it is needed");

  // Refills the used half of the ring buffer of page numbers, with cp.async. The numbers arrive with the next key tile.
  __device__ void fetch_pages(int sequence) {
    const Step step = step_.ahead(launch_, kHalfRing + lane());
    const auto [address, exists] = loader_.find_page(sequence, step);
    if (lane() < kHalfRing) {
      fetch_or_zero<sizeof(int32_t)>(shared_address(&pages_[step.index % kPageSteps]), address, exists);
    }
  }

  // Waits for this warp's copies of the tile kAhead steps after the current one. With a 4-bit cache, it then expands
  // this warp's tokens of that tile to int8.
  template <int kAhead>
  __device__ void receive() const {
    wait_copies<kKeyLead - kAhead>();
    if constexpr (C::kPacked) {
      const Step step{step_.first_key, step_.index + kAhead};
      __syncwarp();
      keep_order();
      loader_.expand(keys_, step);
      loader_.expand(values_, step);
      keep_order();
    }
  }

  [[nodiscard]] __device__ int page_of(Step step) const { return pages_[step.index % kPageSteps]; }

  __device__ void refill_single_key_stage() {
    if constexpr (C::kKeyStages == 1) {
      loader_.fetch(keys_, launch_.keys, step_.next(launch_), next_page_);
      commit_copies();
    }
  }

  // Starts the copies for `step`, into the stages that the previous step has freed.
  __device__ void fetch_ahead(Step step, int page) {
    if constexpr (C::kKeyStages > 1) loader_.fetch(keys_, launch_.keys, step, page);
    loader_.fetch(values_, launch_.values, step, page);
    commit_copies();
  }

  const Launch& launch_;
  Seat<C> seat_;
  TileLoader<C> loader_;
  KeyRing<C>& keys_;
  ValueRing<C>& values_;
  PageRing& pages_;
  Step step_;
  int first_page_;  // in lane i < kPageSteps, the page of this warp's keys in the block's i-th key tile
  int next_page_ = 0;
};

}  // namespace ampflash::cuda::flash
