// The Q.K matmul over one warp's slice of the head's dimensions.
//
// A dot product may take its terms in any order. So each thread uses whole 16-byte chunks of a key, and the same
// dimensions of a query, directly as mma fragments. The queries go from global memory straight to registers.
//
// A warp's slice is not contiguous: each half of the head is cut into kSlices equal parts, and slice s is part s of
// both halves. That suits caches with compact keys, which store only the key dimensions that RoPE rotates (0-63 and
// 256-319 of 512), because those are exactly slice 0.
#pragma once

#include <type_traits>

#include "kernels/cuda/attention/tiles.cuh"

namespace ampflash::cuda::flash {

// One warp's queries, held in registers. `Place` says which queries, and which slice of their dimensions, the warp has.
template <typename C, typename Place = Seat<C>>
class Queries {
 public:
  // How many groups of 8 keys Q.K processes at once. That makes kRowTiles * kColumnTiles independent accumulators. Four
  // are enough to hide the mma latency, and only int8 queries leave registers for more.
  static constexpr int kColumnTiles = C::kInt8Scores ? 4 : 4 / C::kRowTiles;
  using Sums = std::conditional_t<C::kInt8Scores, uint32_t, float>[C::kRowTiles][kColumnTiles][4];

  // Starts loading the queries; arrange() waits for them. Out-of-range rows and dimensions load some valid data instead
  // of being skipped, because predicated loads would be serialized.
  __device__ Queries(const Launch& launch, Place seat, const QueryTile& tile) : seat_(seat) {
#pragma unroll
    for (int octet = 0; octet < C::kOctets; ++octet) {
      const uint16_t* query =
          opaque(query_row(launch.args, tile.locate(launch, min(seat_.pair(octet), tile.pairs - 1))));
#pragma unroll
      for (int i = 0; i < kLoadedWords; i += 4) {
        const uint4 four = load_now(query + (dim_of(i) < launch.args.head_dim ? dim_of(i) : 0U));
        loaded_[octet][i] = four.x, loaded_[octet][i + 1] = four.y, loaded_[octet][i + 2] = four.z,
        loaded_[octet][i + 3] = four.w;
      }
    }
  }

  __device__ void arrange(HalfType type, int head_dim) {
#pragma unroll
    for (int octet = 0; octet < C::kOctets; ++octet) {
      // For dimensions past the head size, the constructor loaded other dimensions of the query. That is harmless with
      // 16-bit keys, which are zero past the head size. But 8-bit keys are copied in chunks of 16 dimensions, and the
      // last chunk may reach past the head size, so those query dimensions must be zeroed.
      if constexpr (C::kScaled && !C::kCompactKeys) {
#pragma unroll
        for (int i = 0; i < kLoadedWords; ++i) loaded_[octet][i] = dim_of(i / 4 * 4) < head_dim ? loaded_[octet][i] : 0;
      }
      if constexpr (C::kInt8Scores) {
        keep_as_int8(octet, type, peak(octet, type));
      } else if constexpr (C::kScaled) {
        keep_as_fp16(octet, type, loaded_[octet]);
      } else {
#pragma unroll
        for (int i = 0; i < kLoadedWords; ++i) word(octet, i) = loaded_[octet][i];
      }
    }
  }

  // The largest magnitude in this warp's slice of a query, from which its int8 scale is chosen.
  [[nodiscard]] __device__ float peak(int octet, HalfType type) const {
    float largest = 0;
#pragma unroll
    for (const uint32_t halves : loaded_[octet]) {
      const float2 two = unpack_halves(type, halves);
      largest = fmaxf(largest, fmaxf(fabsf(two.x), fabsf(two.y)));
    }
    return quad_max(largest);
  }

  // Quantizes this warp's slice of a query to int8, with the scale that maps `peak` to 127.
  __device__ void keep_as_int8(int octet, HalfType type, float peak) {
    scales_[octet] = peak * (1 / largest_code(CacheCodec::kInt8));
    const float inverse = scales_[octet] > 0 ? fast_inverse(scales_[octet]) : 0;
    const auto two_bytes = [&](uint32_t halves) {
      const float2 two = unpack_halves(type, halves);
      return __byte_perm(__float2int_rn(two.x * inverse), __float2int_rn(two.y * inverse), 0x40);
    };
#pragma unroll
    for (int i = 0; i < kLoadedWords; i += 2) {
      word(octet, i / 2) = __byte_perm(two_bytes(loaded_[octet][i]), two_bytes(loaded_[octet][i + 1]), 0x5410);
    }
  }

  [[nodiscard]] __device__ float int8_scale(int octet) const { return scales_[octet]; }

  // Computes a key tile's partial scores, and calls take(octet, n, scores) with the thread's two scores for each group
  // of 8 queries (`octet`) and of 8 keys (`n`). They still lack the scales of the query and of the keys. Each chunk of
  // the keys is read from shared memory while earlier chunks are multiplied.
  template <typename Tile, typename Take>
  __device__ void score(const Tile& tile, const Take& take) const {
    const uint32_t address = tile.address(quad(), first_chunk());
    Keys keys[kPasses * kChunks];
#pragma unroll
    for (int part = 0; part < C::kKeysReadAhead; ++part) keys[part] = read_keys<Tile>(address, part);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      Sums sums = {};
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const int part = pass * kChunks + chunk;
        if (part + C::kKeysReadAhead < kPasses * kChunks)
          keys[part + C::kKeysReadAhead] = read_keys<Tile>(address, part + C::kKeysReadAhead);
        multiply(chunk, keys[part], sums);
      }
#pragma unroll
      for (int n = 0; n < kColumnTiles; ++n) {
#pragma unroll
        for (int octet = 0; octet < C::kOctets; ++octet)
          take(octet, pass * kColumnTiles + n, as_floats(sums, octet, n));
      }
    }
  }

  // Adds a key tile's unscaled partial scores to `sums`. Usable only if Sums has room for all 32 keys (kPasses == 1).
  template <typename Tile>
  __device__ void add_scores(const Tile& tile, Sums& sums) const {
    static_assert(kPasses == 1);
    const uint32_t address = tile.address(quad(), first_chunk());
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) multiply(chunk, read_keys<Tile>(address, chunk), sums);
  }

  // The thread's two sums for its query in `octet` and the n-th group of 8 keys.
  static __device__ float2 as_floats(const Sums& sums, int octet, int n) {
    const auto* two = &sums[octet / 2][n][octet % 2 * 2];
    using Sum = std::conditional_t<C::kInt8Scores, int, float>;
    return {static_cast<float>(static_cast<Sum>(two[0])), static_cast<float>(static_cast<Sum>(two[1]))};
  }

 private:
  static constexpr int kChunkDims = kChunkBytes / C::kElementBytes;
  static constexpr int kHalfSliceChunks = C::kSliceDims / 2 / kChunkDims;
  static constexpr int kChunks = 2 * kHalfSliceChunks / 4;  // how many 16-byte chunks a thread reads of each key
  static constexpr int kLoadedWords = kChunks * kChunkDims / 2;
  static constexpr int kStepsPerChunk = C::kScaled && !C::kInt8Scores ? 4 : 2;
  static constexpr int kPasses = kKeyTile / (8 * kColumnTiles);
  static_assert(kHalfSliceChunks % 4 == 0);

  struct Keys {
    uint32_t words[kColumnTiles][4];
  };

  [[nodiscard]] __device__ int first_chunk() const { return seat_.slice() * kHalfSliceChunks + quad_lane(); }

  // The offset, in 16-byte chunks, from the first to the i-th chunk that a thread reads from a key. The key has
  // `key_chunks` chunks in all.
  static constexpr __device__ int chunk_step(int i, int key_chunks) {
    return i / (kChunks / 2) * (key_chunks / 2) + i % (kChunks / 2) * 4;
  }

  __device__ uint32_t& word(int octet, int index) {
    return fragments_[octet / 2][index / 2][index % 2 * 2 + octet % 2];
  }

  // The first of the 8 consecutive head dimensions that this thread's 32-bit query words i to i + 3 hold.
  [[nodiscard]] __device__ int dim_of(int i) const {
    return (first_chunk() + chunk_step(2 * i / kChunkDims, C::kHeadDim / kChunkDims)) * kChunkDims + 2 * i % kChunkDims;
  }

  // Converts a query to fp16, with its dimensions in the order that decode_bytes() gives a key's.
  __device__ void keep_as_fp16(int octet, HalfType type, const uint32_t (&words)[kLoadedWords]) {
#pragma unroll
    for (int i = 0; i < kLoadedWords; i += 2) {
      const float2 low = unpack_halves(type, words[i]);
      const float2 high = unpack_halves(type, words[i + 1]);
      word(octet, i) = pack_halves<false>(low.x, high.x);
      word(octet, i + 1) = pack_halves<false>(low.y, high.y);
    }
  }

  template <typename Tile>
  static __device__ Keys read_keys(uint32_t address, int part) {
    const uint32_t chunk = Tile::advance(address, chunk_step(part % kChunks, Tile::kStride / kChunkBytes));
    Keys keys;
#pragma unroll
    for (int n = 0; n < kColumnTiles; ++n) {
      load_words(keys.words[n], chunk + 8 * (part / kChunks * kColumnTiles + n) * Tile::kStride);
    }
    return keys;
  }

  __device__ void multiply(int chunk, const Keys& keys, Sums& sums) const {
#pragma unroll
    for (int step = 0; step < kStepsPerChunk; ++step) {
#pragma unroll
      for (int n = 0; n < kColumnTiles; ++n) multiply_step(chunk, step, keys.words[n], n, sums);
    }
  }

  __device__ void multiply_step(int chunk, int step, const uint32_t (&key)[4], int n, Sums& sums) const {
#pragma unroll
    for (int m = 0; m < C::kRowTiles; ++m) {
      const uint32_t (&query)[4] = fragments_[m][chunk * kStepsPerChunk + step];
      if constexpr (C::kInt8Scores) {
        mma_int8(sums[m][n], query, key[2 * step], key[2 * step + 1]);
      } else if constexpr (C::kScaled) {
        const auto [even, odd] = decode_bytes<C::kElement>(key[step]);
        mma_half<false>(sums[m][n], query, even, odd);
      } else {
        mma_half<C::kBf16Scores>(sums[m][n], query, key[2 * step], key[2 * step + 1]);
      }
    }
  }

  Place seat_;
  uint32_t loaded_[C::kOctets][kLoadedWords];
  uint32_t fragments_[C::kRowTiles][kChunks * kStepsPerChunk][4];
  float scales_[C::kOctets];  // the queries' scales, if they are quantized to int8
};

}  // namespace ampflash::cuda::flash
