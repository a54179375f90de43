// Copies key and value tiles from the paged KV cache into shared memory. Each warp copies a few of a tile's tokens.
#pragma once

#include "kernels/cache_codes.h"
#include "kernels/cuda/attention/tiles.cuh"

namespace ampflash::cuda::flash {

// Eight lanes copy one token, 128 bytes at a time. A warp's tokens of a tile all lie in one page, so the warp needs
// only one page number for each tile. Tokens that no query sees, and dimensions past the head size, are filled with
// zeros: the memory there may hold NaN, which a softmax weight of zero would not cancel.
template <typename C>
class TileLoader {
 public:
  __device__ TileLoader(const Launch& launch, Seat<C> seat, KeyRange keys)
      : launch_(launch), first_key_(seat.warp * kKeysPerWarp), keys_(keys) {}

  [[nodiscard]] __device__ bool is_past_the_end(Step step) const { return step.first_key >= keys_.end; }

  struct PageEntry {
    const int32_t* address;
    bool exists;
  };

  // The page-table entry for this warp's keys in the key tile `step`. This function runs rarely, so it recomputes the
  // warp's first key instead of keeping `first_key_` in a register.
  [[nodiscard]] __device__ PageEntry find_page(int sequence, Step step) const {
    const PageTable& table = launch_.args.cache.table;
    const int position = step.first_key + static_cast<int>(threadIdx.x / kWarpSize) * kKeysPerWarp;
    const uint32_t entry =
        static_cast<uint32_t>(sequence * table.stride) + (launch_.page_tokens.divide(position) & table.index_mask);
    return {table.pages + entry, position < keys_.end};
  }

  template <typename Ring>
  __device__ void fetch(Ring& ring, const CacheSource& source, Step step, uint32_t page) const {
    const uint32_t zero = unknown_zero(step);
    const uint32_t lane = (threadIdx.x + zero) % kWarpSize;
    const uint32_t chunk = lane % kChunksPerLine;
    const uint32_t key = lane / kChunksPerLine;  // counted from the warp's first key
    const int position = step.first_key + first_key_;
    Place place{kv_head() + zero, page, launch_.page_tokens.remainder(position) + key};
    const char* from = opaque(place.in(source.elements) + chunk * kChunkBytes);
    const uint32_t to = ring.tile_at(step).address(first_key_ + key, chunk);
#pragma unroll
    for (int later = 0; later < kKeysPerWarp; later += kKeysAtOnce) {
      const bool seen = static_cast<uint32_t>(position + later - keys_.begin) + key < key_count();
      if constexpr (C::kPacked) {
        fetch_packed(ring, source, step.index % Ring::kSize, first_key_ + later + key, chunk, from, place, seen);
      } else {
#pragma unroll
        for (int byte = 0; byte < Ring::Tile::kStride; byte += kLineBytes) {
          const bool inside = C::kCompactKeys || static_cast<int>(chunk * kChunkBytes) < source.head_bytes - byte;
          fetch_or_zero<kChunkBytes>(Ring::Tile::later_key(to, later) + byte, from + byte, seen && inside);
        }
      }
      from += uint64_t{source.elements.token} * kKeysAtOnce;
      if (C::kScaled && !C::kPacked && chunk == 0) {
        fetch_or_zero<sizeof(float)>(shared_address(ring.scales_at(step) + first_key_ + later + key),
                                     place.in(source.scales), seen);
      }
      place.token += kKeysAtOnce;
    }
  }

  // Expands this warp's tokens of a 4-bit tile to int8 codes with one float scale a token, in place in shared memory.
  // Call it after the tile's copies have arrived. Each lane expands groups of 16 dimensions that share a multiplier.
  template <typename Ring>
  __device__ void expand(Ring& ring, Step step) const {
    const uint32_t stage = step.index % Ring::kSize;
    const uint32_t lane = (threadIdx.x + unknown_zero(step)) % kWarpSize;
    const uint32_t chunk = lane % kChunksPerLine;
#pragma unroll
    for (int later = 0; later < kKeysPerWarp; later += kKeysAtOnce) {
      const uint32_t key = first_key_ + later + lane / kChunksPerLine;
      const auto words = load_as<Pack<uint32_t, Ring::kLines>>(ring.scale_words[stage][key][chunk / kInt4WordGroups]);
      uint2 nibbles[Ring::kLines];
#pragma unroll
      for (int line = 0; line < Ring::kLines; ++line) {
        nibbles[line] = reinterpret_cast<const uint2*>(packed_line(ring.tiles[stage], key, line))[chunk];
      }
      __syncwarp();
      if (chunk == 0) ring.scales[stage][key] = int4_scale(words.at[0]);
      std::byte* codes = shared_pointer(ring.tiles[stage].address(key, chunk));
#pragma unroll
      for (int line = 0; line < Ring::kLines; ++line) {
        const int multiplier = int4_multiplier(words.at[line], chunk % kInt4WordGroups);
        const auto [low, high] = nibbles[line];
        store_as(codes + line * kLineBytes, uint4{int4_codes(low, multiplier), int4_codes(low >> 4, multiplier),
                                                  int4_codes(high, multiplier), int4_codes(high >> 4, multiplier)});
      }
    }
  }

 private:
  static constexpr int kKeysPerWarp = kKeyTile / C::kWarps;
  static constexpr int kKeysAtOnce = kWarpSize / kChunksPerLine;
  static_assert(kKeysPerWarp >= kKeysAtOnce && kKeysPerWarp <= 16);

  // Always 0, as a tile starts at a multiple of 32, but the compiler cannot prove that. Addresses that depend on it are
  // therefore recomputed at each use, and take no registers during the matmuls, which have none to spare.
  static __device__ uint32_t unknown_zero(Step step) {
    static_assert(kKeyTile % kWarpSize == 0);
    return static_cast<uint32_t>(step.first_key) % kWarpSize;
  }

  [[nodiscard]] __device__ uint32_t key_count() const { return max(keys_.end - keys_.begin, 0); }

  struct Place {
    uint32_t head;
    uint32_t page;
    uint32_t token;

    [[nodiscard]] __device__ const char* in(const ByteStrides& tensor) const {
      return tensor.data + head * tensor.head + uint64_t{page} * tensor.page + uint64_t{token} * tensor.token;
    }
  };

  // In a 4-bit cache, 128 dimensions take 64 bytes. Returns where those bytes wait in shared memory until expand()
  // turns them into a whole 128-byte line. To avoid bank conflicts, they wait in the first half of that line if key +
  // line is even, and otherwise in its second half.
  template <typename Tile>
  static __device__ const uint4* packed_line(const Tile& tile, uint32_t key, uint32_t line) {
    return &tile.chunks[key][line * kChunksPerLine + (key ^ line) % 2 * (kChunksPerLine / 2)];
  }

  // Copies one token of a 4-bit cache, with eight lanes. Together they copy 256 dimensions (128 bytes) at a time. Each
  // lane also copies at most one of the token's words of scales.
  template <typename Ring>
  static __device__ void fetch_packed(Ring& ring, const CacheSource& source, uint32_t stage, uint32_t key,
                                      uint32_t chunk, const char* from, Place place, bool seen) {
    constexpr int kHalfLine = kChunksPerLine / 2;
    const uint32_t to = shared_address(packed_line(ring.tiles[stage], key, chunk / kHalfLine) + chunk % kHalfLine);
    const auto exists = [&](uint32_t byte) { return C::kCompactKeys || static_cast<int>(byte) < source.head_bytes; };
    if (Ring::kLines > 1 || chunk < kHalfLine) {
#pragma unroll
      for (int i = 0; 2 * i < Ring::kLines; ++i) {
        fetch_or_zero<kChunkBytes>(to + 2 * i * kLineBytes, from + i * kLineBytes,
                                   seen && exists(i * kLineBytes + chunk * kChunkBytes));
      }
    }
    if (chunk < 2 * Ring::kLines) {
      fetch_or_zero<sizeof(uint32_t)>(shared_address(&ring.scale_words[stage][key][chunk % 2][chunk / 2]),
                                      place.in(source.scales) + chunk * sizeof(uint32_t),
                                      seen && exists(chunk * kInt4WordDims / 2));
    }
  }

  const Launch& launch_;
  int first_key_;  // the warp's first key within a tile
  KeyRange keys_;
};

}  // namespace ampflash::cuda::flash
