// The way of keys and values from their pages into shared memory.
#pragma once

#include "kernels/cuda/attention/tiles.cuh"

namespace ampflash::cuda::flash {

// Eight lanes copy a key, a line at a time, so a thread needs one pointer for each of its keys, and they lie in one
// page. Keys that no pair sees, and dimensions past the head's size, become zeros: the memory there may hold NaN, and a
// weight of zero would not cancel that.
template <typename C>
class TileLoader {
 public:
  __device__ TileLoader(const Launch& launch, Seat<C> seat, int sequence, KeyRange keys)
      : launch_(launch),
        first_entry_(static_cast<uint32_t>(sequence * launch.args.cache.table.stride)),
        first_key_(seat.warp * kKeysPerWarp),
        keys_(keys) {}

  [[nodiscard]] __device__ bool is_past_the_end(Step step) const { return step.first_key >= keys_.end; }

  // Of the warp's keys.
  [[nodiscard]] __device__ int find_page(Step step) const {
    const PageTable& table = launch_.args.cache.table;
    const int position = step.first_key + first_key_;
    const uint32_t entry = first_entry_ + (launch_.page_tokens.divide(position) & table.index_mask);
    return position < keys_.end ? __ldg(table.pages + entry) : 0;
  }

  template <typename Ring>
  __device__ void fetch(Ring& ring, const CacheSource& source, Step step, uint32_t page) const {
    // A tile starts at a multiple of 32, so this is lane(). As the compiler cannot tell, it derives the addresses here,
    // and does not hold them through the products, which have no registers to spare.
    static_assert(kKeyTile % kWarpSize == 0);
    const uint32_t lane = (threadIdx.x + step.first_key) % kWarpSize;
    const int chunk = static_cast<int>(lane % kChunksPerLine);
    const uint32_t first_token = launch_.page_tokens.remainder(step.first_key + first_key_);
#pragma unroll
    for (int later = 0; later < kKeysPerWarp; later += kKeysAtOnce) {
      const int key = first_key_ + later + static_cast<int>(lane / kChunksPerLine);
      const uint32_t token = first_token + later + lane / kChunksPerLine;
      const bool seen = step.first_key + key >= keys_.begin && step.first_key + key < keys_.end;
      const int bytes_left = seen ? source.head_bytes - chunk * kChunkBytes : 0;
      const char* from = skip_chunks(locate(source.elements, page, token), chunk);
      const uint32_t to = ring.tile_at(step).address(key, chunk);
#pragma unroll
      for (int byte = 0; byte < Ring::Tile::kStride; byte += kLineBytes) {
        fetch_or_zero<kChunkBytes>(to + byte, from + byte, byte < bytes_left);
      }
      if (C::kScaled && chunk == 0) {
        fetch_or_zero<sizeof(float)>(shared_address(ring.scales_at(step) + key), locate(source.scales, page, token),
                                     seen);
      }
    }
  }

 private:
  static constexpr int kKeysPerWarp = kKeyTile / C::kWarps;
  static constexpr int kKeysAtOnce = kWarpSize / kChunksPerLine;
  static_assert(kKeysPerWarp >= kKeysAtOnce && kKeysPerWarp <= 16);

  static __device__ const char* locate(const ByteStrides& tensor, uint32_t page, uint32_t token) {
    return tensor.data + static_cast<uint32_t>(kv_head()) * tensor.head + uint64_t{page} * tensor.page +
           uint64_t{token} * tensor.token;
  }

  const Launch& launch_;
  uint32_t first_entry_;
  int first_key_;  // of the warp's, within a tile
  KeyRange keys_;
};

// Walks the steps and keeps the rings full, looking each page up a step before it is needed. With one stage, keys and
// values take turns, and each is fetched as soon as the other comes into use:
//
//     scores      before_softmax      softmax      before_values      P.V      advance
//                 fetch next keys                  values landed               keys landed, fetch their values
template <typename C>
class Pipeline {
 public:
  __device__ Pipeline(const Launch& launch, Seat<C> seat, const TileLoader<C>& loader, KeyRing<C>& keys,
                      ValueRing<C>& values, Step first)
      : launch_(launch),
        seat_(seat),
        loader_(loader),
        keys_(keys),
        values_(values),
        step_(first),
        page_(loader.find_page(first)) {}

  [[nodiscard]] __device__ Step step() const { return step_; }
  [[nodiscard]] __device__ bool done() const { return loader_.is_past_the_end(step_); }

  __device__ void fill() {
    Step step = step_;
#pragma unroll
    for (int i = 0; i < kKeyLead; ++i) {
      loader_.fetch(keys_, launch_.keys, step, page_);
      if constexpr (C::kValueStages > 1) {
        loader_.fetch(values_, launch_.values, step, page_);
        step = step.next(launch_);
        page_ = loader_.find_page(step);
      }
      commit_copies();
    }
    fetch_ahead(next_page());
  }

  // Returns once the first step's keys have landed.
  __device__ void before_first_step() const {
    wait_copies<kKeyLead>();
    sync_block();
  }

  // This and before_values() also order the exchange within a row group.
  __device__ void before_softmax() {
    C::kKeyStages == 1 ? sync_block() : sync_row_group();
    if constexpr (!C::kLateKeyFetch) refill_single_key_stage();
  }

  __device__ void after_receiving_scores() {
    if constexpr (C::kLateKeyFetch) refill_single_key_stage();
  }

  // Returns whether any warp of the row group, or perhaps of the block, came with `flag` set.
  __device__ bool before_values(bool flag) const {
    if constexpr (C::kValueStages == 1) {
      wait_copies<1>();
      return sync_named_any<C::kThreads>(0, flag);
    }
    if constexpr (C::kSlices > 1) return sync_named_any<kGroupThreads>(1 + seat_.row_group(), flag);
    return flag;
  }

  // Returns once the next step's keys have landed and every warp has left this one. That is inside this step's loop
  // body, where the last products can hide the barrier.
  __device__ void advance() {
    step_ = step_.next(launch_);
    const int page = next_page();
    wait_copies<kKeyLead - 1>();
    sync_block();
    fetch_ahead(page);
  }

  // A step of a warp that has no pairs.
  __device__ void only_load() {
    before_softmax();
    after_receiving_scores();
    before_values(false);
    advance();
  }

  // The last copies lie past the keys and only write zeros, but must land before the block ends.
  static __device__ void drain() { wait_copies<0>(); }

  __device__ void sync_row_group() const {
    if constexpr (C::kSlices > 1) sync_named<kGroupThreads>(1 + seat_.row_group());
  }

 private:
  static constexpr int kGroupThreads = C::kSlices * kWarpSize;
  static constexpr int kKeyLead = std::max(1, C::kKeyStages - 1);

  // Not __syncthreads(), which every warp must reach at the same place in the code.
  static __device__ void sync_block() { sync_named<C::kThreads>(0); }

  __device__ void refill_single_key_stage() {
    if constexpr (C::kKeyStages == 1) {
      loader_.fetch(keys_, launch_.keys, step_.next(launch_), page_);
      commit_copies();
      if constexpr (C::kValueStages > 1) page_ = loader_.find_page(step_.ahead<2>(launch_));
    }
  }

  // Compact keys lag their values, so there the page changes only with the keys.
  [[nodiscard]] __device__ int next_page() const {
    return C::kKeyStages == C::kValueStages ? loader_.find_page(step_.ahead<C::kValueStages>(launch_)) : page_;
  }

  // Into the stages that the step before has left.
  __device__ void fetch_ahead(int following_page) {
    const Step fetched = step_.ahead<C::kValueStages - 1>(launch_);
    if constexpr (C::kKeyStages > 1) loader_.fetch(keys_, launch_.keys, fetched, page_);
    loader_.fetch(values_, launch_.values, fetched, page_);
    commit_copies();
    page_ = following_page;
  }

  const Launch& launch_;
  Seat<C> seat_;
  TileLoader<C> loader_;
  KeyRing<C>& keys_;
  ValueRing<C>& values_;
  Step step_;
  int page_;  // of the next fetch
};

}  // namespace ampflash::cuda::flash
