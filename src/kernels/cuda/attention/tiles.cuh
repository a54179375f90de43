// Key and value tiles in shared memory, and their way there from the pages.
#pragma once

#include "kernels/cuda/attention/config.cuh"
#include "kernels/cuda/attention/instructions.cuh"
#include "kernels/cuda/attention/work.cuh"

namespace ampflash::cuda::flash {

inline constexpr int kChunkBytes = 16;
inline constexpr int kChunksPerLine = 8;  // the 32 banks
inline constexpr int kLineBytes = kChunkBytes * kChunksPerLine;

// Values are read one chunk from each of 8 keys at a time, and keys 4 chunks from each of 2. Permuting a line's chunks
// by the key's low bits, with the lowest moved to the top, spreads both over all banks.
template <int kRowBytes>
struct CacheTile {
  static_assert(kRowBytes % kLineBytes == 0, "a key must cover whole lines");
  static constexpr int kStride = kRowBytes;

  uint4 chunks[kKeyTile][kRowBytes / kChunkBytes];

  [[nodiscard]] __device__ uint32_t address(int key, int chunk) const {
    const int swizzle = (key & 1) << 2 | (key >> 1 & 3);
    return shared_address(chunks) + key * kRowBytes + (chunk ^ swizzle) * kChunkBytes;
  }

  // address(key, chunk + step) from address(key, chunk), where chunk and step share no bits. One register then serves
  // a whole tile.
  static __device__ uint32_t advance(uint32_t address, int step) {
    return (address ^ step % kChunksPerLine * kChunkBytes) + step / kChunksPerLine * kLineBytes;
  }
};

template <typename C, int kDims, int kStages>
struct TileRing {
  CacheTile<kDims * C::kElementBytes> tiles[kStages];
  alignas(kLineBytes) float scales[C::kScaled ? kStages : 1][kKeyTile];

  static __device__ uint32_t stage(Step step) { return step.index % kStages; }
  [[nodiscard]] __device__ const auto& tile_at(Step step) const { return tiles[stage(step)]; }
  [[nodiscard]] __device__ const float* scales_at(Step step) const { return scales[C::kScaled ? stage(step) : 0]; }
};

template <typename C>
using KeyRing = TileRing<C, C::kKeyDims, C::kKeyStages>;
template <typename C>
using ValueRing = TileRing<C, C::kHeadDim, C::kValueStages>;

struct TokenSlot {
  uint32_t page;
  uint32_t token;
};

// Eight lanes copy a key, a line at a time, so a thread needs one pointer. A thread's keys lie in one page. Keys that
// no pair sees, and dimensions past the head's size, become zeros: the memory there may hold NaN, and a weight of zero
// would not cancel that.
template <typename C>
class TileLoader {
 public:
  __device__ TileLoader(const Launch& launch, int sequence, KeyRange keys)
      : launch_(launch), first_entry_(static_cast<uint32_t>(sequence * launch.args.cache.table.stride)), keys_(keys) {}

  // Of the thread's first key.
  [[nodiscard]] __device__ TokenSlot find(Step step) const {
    const PageTable& table = launch_.args.cache.table;
    const int position = step.first_key + first_key();
    const uint32_t entry = first_entry_ + (launch_.page_tokens.divide(position) & table.index_mask);
    const int page = position < keys_.end ? __ldg(table.pages + entry) : 0;
    return {static_cast<uint32_t>(page), static_cast<uint32_t>(launch_.page_tokens.remainder(position))};
  }

  __device__ void fetch_keys(KeyRing<C>& ring, Step step, TokenSlot slot) const {
    fetch(ring, launch_.keys, launch_.key_scales, C::kCompactKeys ? kCompactKeyDims : launch_.args.head_dim, step,
          slot);
  }

  __device__ void fetch_values(ValueRing<C>& ring, Step step, TokenSlot slot) const {
    fetch(ring, launch_.values, launch_.value_scales, C::kCompactKeys ? kMaxHeadDim : launch_.args.head_dim, step,
          slot);
  }

 private:
  static constexpr int kKeysPerWarp = kKeyTile / C::kWarps;
  static constexpr int kKeysAtOnce = kWarpSize / kChunksPerLine;
  static_assert(kKeysPerWarp >= kKeysAtOnce && kKeysPerWarp <= 16);

  static __device__ int first_key() {
    if constexpr (kKeysPerWarp == kKeysAtOnce) return static_cast<int>(threadIdx.x / kChunksPerLine);
    return Seat<C>::warp() * kKeysPerWarp + Seat<C>::lane() / kChunksPerLine;
  }

  static __device__ const char* locate(const ByteStrides& tensor, TokenSlot slot, int later) {
    return tensor.data + blockIdx.z * tensor.head + uint64_t{slot.page} * tensor.page +
           uint64_t{slot.token + later} * tensor.token;
  }

  template <typename Ring>
  __device__ void fetch(Ring& ring, const ByteStrides& tensor, const ByteStrides& scales, int dims, Step step,
                        TokenSlot slot) const {
    auto& tile = ring.tiles[Ring::stage(step)];
    const int chunk = Seat<C>::lane() % kChunksPerLine;
#pragma unroll
    for (int i = 0; i < kKeysPerWarp; i += kKeysAtOnce) {
      const int key = first_key() + i;
      const bool seen = step.first_key + key >= keys_.begin && step.first_key + key < keys_.end;
      const int bytes_left = seen ? dims * C::kElementBytes - chunk * kChunkBytes : 0;
      const char* source = opaque(locate(tensor, slot, i) + chunk * kChunkBytes);
      const uint32_t destination = tile.address(key, chunk);
#pragma unroll
      for (int byte = 0; byte < tile.kStride; byte += kLineBytes) {
        fetch_or_zero<kChunkBytes>(destination + byte, source + byte, byte < bytes_left);
      }
      if (C::kScaled && chunk == 0) {
        fetch_or_zero<sizeof(float)>(shared_address(ring.scales_at(step) + key), locate(scales, slot, i), seen);
      }
    }
  }

  const Launch& launch_;
  uint32_t first_entry_;
  KeyRange keys_;
};

// Keeps the rings full, and looks pages up a step before it needs them. With one stage, keys and values take turns:
// each is fetched while the other is in use.
template <typename C>
class Pipeline {
 public:
  __device__ Pipeline(const Launch& launch, const TileLoader<C>& loader, KeyRing<C>& keys, ValueRing<C>& values,
                      Step step)
      : launch_(launch), loader_(loader), keys_(keys), values_(values), slot_(loader.find(step)) {
#pragma unroll
    for (int i = 0; i < kLead; ++i) {
      loader_.fetch_keys(keys_, step, slot_);
      if constexpr (C::kValueStages > 1) {
        loader_.fetch_values(values_, step, slot_);
        step = step.next(launch_);
        slot_ = loader_.find(step);
      }
      commit_copies();
    }
  }

  // Returns once the step's keys have landed and every warp has left the step before.
  __device__ void before_scores(Step step) {
    const Step fetched = step.ahead<C::kValueStages - 1>(launch_);
    wait_copies<kLead - 1>();
    sync_block();
    if constexpr (C::kKeyStages > 1) loader_.fetch_keys(keys_, fetched, slot_);
    loader_.fetch_values(values_, fetched, slot_);
    commit_copies();
    if constexpr (C::kKeyStages == C::kValueStages) slot_ = loader_.find(fetched.next(launch_));
  }

  // Both of these also order the exchange within a row group.
  __device__ void after_scores(Step step) {
    if constexpr (C::kKeyStages == 1) {
      sync_block();
      loader_.fetch_keys(keys_, step.next(launch_), slot_);
      commit_copies();
      if constexpr (C::kValueStages > 1) slot_ = loader_.find(step.ahead<2>(launch_));
    } else {
      sync_row_group();
    }
  }

  __device__ void before_values() const {
    if constexpr (C::kValueStages == 1) {
      wait_copies<1>();
      sync_block();
    } else {
      sync_row_group();
    }
  }

  // The last fetches lie past the keys and only write zeros, but must land before the block ends.
  static __device__ void drain() { wait_copies<0>(); }

  static __device__ void sync_row_group() {
    if constexpr (C::kSlices > 1) sync_named<C::kSlices * kWarpSize>(1 + Seat<C>::row_group());
  }

 private:
  static constexpr int kLead = std::max(1, C::kKeyStages - 1);

  // Not __syncthreads(), which every warp must reach at the same place in the code.
  static __device__ void sync_block() { sync_named<C::kThreads>(0); }

  const Launch& launch_;
  TileLoader<C> loader_;
  KeyRing<C>& keys_;
  ValueRing<C>& values_;
  TokenSlot slot_;  // of the next fetch
};

}  // namespace ampflash::cuda::flash
