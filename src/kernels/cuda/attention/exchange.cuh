// What the warps of a row group tell each other. Each sends its partial scores to the octet's owner, which answers
// with the softmax weights. Lane i only ever talks to lane i, so no access has a bank conflict.
#pragma once

#include "kernels/cuda/attention/config.cuh"

namespace ampflash::cuda::flash {

// Of a tile's 32 keys, a thread holds 8 n + 2 quad_lane + {0, 1} for n = 0 to 3.
inline constexpr int kThreadKeys = kKeyTile / 4;

__device__ __forceinline__ int key_offset(int index) { return index / 2 * 8 + index % 2; }

struct OctetScores {
  float of[kThreadKeys];
};

struct OctetWeights {
  uint32_t halves[kThreadKeys / 2];  // in the order of OctetScores
  float decay;                       // what the earlier sums must be multiplied by
};

// Every access is as wide as the registers that the tensor cores keep together, and no wider: anything else costs a
// register move for each product.
template <typename C>
class Exchange {
 public:
  __device__ void send_scores(int octet, int column_tile, float2 scores) {
    box(octet / C::kOwnedOctets).scores[octet - C::kOwnedOctets][column_tile][Seat<C>::lane()] = scores;
  }

  // Sums in pairs. Addition commutes, so the result is the same whichever warp owns the row.
  __device__ void add_received_scores(int octet, OctetScores& scores) {
    static_assert(C::kSlices == 1 || C::kSlices == 2 || C::kSlices == 4);
    if constexpr (C::kSlices > 1) {
#pragma unroll
      for (int n = 0; n < kThreadKeys / 2; ++n) {
        float2 sum = add({scores.of[2 * n], scores.of[2 * n + 1]}, received(octet, n, 1));
        if constexpr (C::kSlices == 4) sum = add(sum, add(received(octet, n, 2), received(octet, n, 3)));
        scores.of[2 * n] = sum.x, scores.of[2 * n + 1] = sum.y;
      }
    }
  }

  __device__ void send_weights(int octet, const OctetWeights& weights) {
    if constexpr (C::kSlices > 1) {
#pragma unroll
      for (int n = 0; n < kThreadKeys / 2; ++n) answer(octet).halves[n][Seat<C>::lane()] = weights.halves[n];
    }
    send_factor(octet, weights.decay);
  }

  __device__ OctetWeights receive_weights(int octet) {
    OctetWeights weights{.decay = receive_factor(octet)};
#pragma unroll
    for (int n = 0; n < kThreadKeys / 2; ++n) weights.halves[n] = answer(octet).halves[n][Seat<C>::lane()];
    return weights;
  }

  __device__ void send_factor(int octet, float value) {
    if constexpr (C::kSlices > 1) answer(octet).factor[Seat<C>::lane()] = value;
  }

  __device__ float receive_factor(int octet) { return answer(octet).factor[Seat<C>::lane()]; }

 private:
  struct Answer {
    uint32_t halves[kThreadKeys / 2][kWarpSize];
    float factor[kWarpSize];
  };

  // A warp's answers take the place of the scores that it has read.
  union Box {
    float2 scores[std::max(1, C::kOctets - C::kOwnedOctets)][kThreadKeys / 2][kWarpSize];
    Answer answers[C::kSlices > 1 ? C::kOwnedOctets : 1];
  };

  // Explicit rounding keeps the compiler from fusing a scale into the owner's term alone.
  static __device__ float2 add(float2 a, float2 b) { return {__fadd_rn(a.x, b.x), __fadd_rn(a.y, b.y)}; }

  // Of the warp whose slice is this one's XOR `distance`.
  __device__ Box& box(int distance) { return boxes_[Seat<C>::warp() ^ distance]; }

  __device__ float2 received(int octet, int column_tile, int distance) {
    return box(0).scores[(distance - 1) * C::kOwnedOctets + octet][column_tile][Seat<C>::lane()];
  }

  __device__ Answer& answer(int octet) { return box(octet / C::kOwnedOctets).answers[octet % C::kOwnedOctets]; }

  Box boxes_[C::kSlices > 1 ? C::kWarps : 1];
};

}  // namespace ampflash::cuda::flash
