// The P.V matmul (softmax weights times values) and its accumulators, for one warp's slice of the head.
#pragma once

#include "kernels/cuda/attention/exchange.cuh"
#include "kernels/cuda/attention/tiles.cuh"

namespace ampflash::cuda::flash {

template <typename C>
class Outputs {
 public:
  using Tile = ValueRing<C>::Tile;

  __device__ explicit Outputs(Seat<C> seat) : seat_(seat) {}

  [[nodiscard]] __device__ uint32_t address_in(const Tile& tile) const {
    return tile.address(lane() % 16, seat_.slice() * kSliceChunks + lane() / 16);
  }

  __device__ void read_ahead(uint32_t address) {
#pragma unroll
    for (int part = 0; part < C::kValuesReadAhead; ++part) first_values_[part] = load(address, 0, part * kLoadTiles);
  }

  __device__ void add(const OctetWeights (&weights)[C::kOctets], uint32_t address) {
    Weights fragments;
#pragma unroll
    for (int octet = 0; octet < C::kOctets; ++octet) {
#pragma unroll
      for (int n = 0; n < 2 * kSteps; ++n)
        fragments[octet / 2][n / 2][n % 2 * 2 + octet % 2] = weights[octet].halves[n];
    }
    if constexpr (C::kFp16Sums) {
      multiply_in_fp16(fragments, address);
    } else {
      multiply(fragments, address);
    }
  }

  // Like add(), for the first kTiles mma tiles of 16 queries, whose weights are read from shared memory as they are
  // needed. `weights` is the address of this lane's first fragment, in an array of uint4 that is indexed by
  // [mma tile][group of 16 keys][lane].
  template <int kTiles>
  __device__ void add_from_shared(uint32_t weights, const Tile& tile) {
    const uint32_t address = address_in(tile);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const Values values[kLoads] = {load(address, step, 0), load(address, step, kLoadTiles)};
#pragma unroll
      for (int m = 0; m < kTiles; ++m) {
        uint32_t fragment[4];
        read_weights(fragment, weights, m, step);
#pragma unroll
        for (int n = 0; n < kColumnTiles; ++n) {
          const uint32_t* two = &values[n / kLoadTiles].words[n % kLoadTiles * 2];
          mma_half<false>(sums_[m][n], fragment, two[0], two[1]);
        }
      }
    }
  }

  // Like the overload above, but accumulates in fp16, 16 dimensions at a time to save registers. It also rescales each
  // query's earlier output by its entry in `factors`, which costs nothing extra here.
  template <int kTiles>
  __device__ void add_from_shared(uint32_t weights, const Tile& tile, const float* factors) {
    const uint32_t address = tile.address(lane(), seat_.slice() * kSliceChunks);
#pragma unroll
    for (int chunk = 0; chunk < kSliceChunks; ++chunk) {
      uint32_t bytes[4];
      load_transposed(bytes, Tile::advance(address, chunk));
      Values values[kSteps];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto [even, odd] = decode_bytes<C::kElement>(bytes[i]);
        values[i / 2].words[i % 2] = even, values[i / 2].words[2 + i % 2] = odd;
      }
#pragma unroll
      for (int m = 0; m < kTiles; ++m) {
        uint32_t fragments[kSteps][4];
#pragma unroll
        for (int step = 0; step < kSteps; ++step) read_weights(fragments[step], weights, m, step);
        // Volatile, so that the compiler rereads the factors and does not hold them in registers.
        const volatile float* own = factors + 16 * m + quad();
        const float2 decays{own[0], own[8]};
#pragma unroll
        for (int i = 0; i < 2; ++i) add_in_fp16(sums_[m][2 * chunk + i], decays, fragments, values, i);
      }
      keep_order();
    }
  }

  __device__ void decay(int octet, float factor) {
#pragma unroll
    for (auto& sums : sums_[octet / 2]) sums[octet % 2 * 2] *= factor, sums[octet % 2 * 2 + 1] *= factor;
  }

  // Writes the outputs of an octet (8 queries) times `factor`. `pair` is the index of this lane's query in the query
  // tile. With several key splits, the outputs are partial results, and their dimensions stay in the order of the mma
  // accumulators (see Partials). The whole warp must call it.
  __device__ void store(const Launch& launch, const QueryTile& tile, int pair, int octet, float factor) const {
    if constexpr (C::kElement == Element::kFp8) factor *= 256;
    const HalfType type = C::output_type(launch.args.type);
    const bool in_order = launch.splits == 1;
    const int dims = pair >= tile.pairs ? 0 : in_order ? launch.args.head_dim : launch.partials.dims;
    uint16_t* row = destination(launch, tile, pair);
    uint32_t words[kGroups][4];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const auto sum = [&](int tile, int i) { return sums_[octet / 2][4 * group + tile][octet % 2 * 2 + i] * factor; };
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        words[group][i] = C::kScaled ? pack_halves(type, sum(i / 2 * 2, i % 2), sum(i / 2 * 2 + 1, i % 2))
                                     : pack_halves(type, sum(i, 0), sum(i, 1));
      }
    }
    int chunk = quad_lane();
    if (in_order) {
#pragma unroll
      for (auto& group : words) gather_chunks(group);
      if constexpr (C::kScaled) chunk = chunk % 2 * 2 + chunk / 2;
    }
    const int first_dim = seat_.slice() * C::kSliceDims + 8 * chunk;
    uint16_t* first = opaque(row + first_dim);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int dim = group * Partials::kGroupDims;
      const uint32_t (&four)[4] = words[group];
      if (dim < dims - first_dim) *reinterpret_cast<uint4*>(first + dim) = {four[0], four[1], four[2], four[3]};
    }
  }

 private:
  static constexpr int kColumnTiles = C::kSliceDims / 8;
  static constexpr int kGroups = C::kSliceDims / Partials::kGroupDims;
  static constexpr int kSteps = kKeyTile / 16;
  static constexpr int kSliceChunks = C::kSliceDims * C::kElementBytes / kChunkBytes;

  using Weights = uint32_t[C::kRowTiles][kSteps][4];

  // How many column tiles (8 dimensions each) one ldmatrix covers. It loads 32 bytes from each of 16 value vectors.
  static constexpr int kLoadTiles = C::kScaled ? 4 : 2;
  static constexpr int kLoads = kColumnTiles / kLoadTiles;
  struct Values {
    uint32_t words[2 * kLoadTiles];
  };

  // Loads value vectors as mma fragments. ldmatrix transposes only 16-bit elements, so a chunk of an 8-bit cache gives
  // one column tile of its even dimensions and one of its odd ones. store() puts them back in order.
  static __device__ Values load(uint32_t address, int step, int first_tile) {
    uint32_t words[4];
    load_transposed(words, Tile::advance(address, 2 * first_tile / kLoadTiles) + 16 * step * Tile::kStride);
    Values values;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (C::kScaled) {
        const auto [even, odd] = decode_bytes<C::kElement>(words[i]);
        values.words[i / 2 * 4 + i % 2] = even, values.words[i / 2 * 4 + 2 + i % 2] = odd;
      } else if constexpr (C::kElement == Element::kBf16 && C::kFp16Sums) {
        const float2 two = unpack_halves<true>(words[i]);
        values.words[i] = pack_halves<false>(two.x, two.y);
      } else {
        values.words[i] = words[i];
      }
    }
    return values;
  }

  // Loads a fragment of softmax weights from shared memory. Some fragments are needed more than once, and `volatile`
  // makes the compiler load them again instead of holding them in registers.
  static __device__ void read_weights(uint32_t (&fragment)[4], uint32_t first, int m, int step) {
    asm volatile("ld.volatile.shared.v4.b32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
                 : "r"(first + (m * kSteps + step) * kWarpSize * kChunkBytes));
  }

  __device__ void multiply(const Weights& weights, uint32_t address) {
#pragma unroll
    for (int part = 0; part < kSteps * kLoads; ++part) {
      const int step = part / kLoads;
      const int n = part % kLoads * kLoadTiles;
      const Values values = part < C::kValuesReadAhead ? first_values_[part] : load(address, step, n);
#pragma unroll
      for (int i = 0; i < kLoadTiles; ++i) {
#pragma unroll
        for (int m = 0; m < C::kRowTiles; ++m) {
          mma_half<C::kBf16Weights>(sums_[m][n + i], weights[m][step], values.words[2 * i], values.words[2 * i + 1]);
        }
      }
    }
  }

  __device__ void multiply_in_fp16(const Weights& weights, uint32_t address) {
#pragma unroll
    for (int n = 0; n < kColumnTiles; n += kLoadTiles) {
      const Values values[kSteps] = {load(address, 0, n), load(address, 1, n)};
#pragma unroll
      for (int i = 0; i < kLoadTiles; ++i) {
#pragma unroll
        for (int m = 0; m < C::kRowTiles; ++m) add_in_fp16(sums_[m][n + i], {1, 1}, weights[m], values, i);
      }
    }
  }

  // Sets `sums` to sums * decays + P.V, for the i-th group of 8 dimensions in `values`. Only one tile's 32 keys are
  // summed in fp16, and `sums` is fp32, so neither the rounding error nor the risk of overflow grows with the context.
  static __device__ void add_in_fp16(float (&sums)[4], float2 decays, const uint32_t (&weights)[kSteps][4],
                                     const Values (&values)[kSteps], int i) {
    uint32_t halves[2] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      mma_fp16_sums(halves, weights[step], values[step].words[2 * i], values[step].words[2 * i + 1]);
    }
    const float2 upper = unpack_halves<false>(halves[0]);
    const float2 lower = unpack_halves<false>(halves[1]);
    sums[0] = fmaf(sums[0], decays.x, upper.x), sums[1] = fmaf(sums[1], decays.x, upper.y);
    sums[2] = fmaf(sums[2], decays.y, lower.x), sums[3] = fmaf(sums[3], decays.y, lower.y);
  }

  // Of two lanes `distance` apart, swaps the lower lane's `second` with the upper lane's `first`.
  static __device__ void trade(uint32_t& first, uint32_t& second, int distance) {
    const bool upper = (threadIdx.x & distance) != 0;
    const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? first : second, distance);
    first = upper ? received : first;
    second = upper ? second : received;
  }

  // Shuffles among the four lanes that share a row, so that each holds 8 adjacent dimensions for one 16-byte store.
  static __device__ void gather_chunks(uint32_t (&words)[4]) {
    if constexpr (!C::kScaled) {
      trade(words[0], words[1], 1);
      trade(words[2], words[3], 1);
    }
    trade(words[0], words[2], C::kScaled ? 1 : 2);
    trade(words[1], words[3], C::kScaled ? 1 : 2);
  }

  Seat<C> seat_;
  Values first_values_[std::max(C::kValuesReadAhead, 1)];
  float sums_[C::kRowTiles][kColumnTiles][4] = {};
};

}  // namespace ampflash::cuda::flash
