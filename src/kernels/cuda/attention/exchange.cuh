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
};

// Every access is as wide as the registers that the tensor cores keep together, and no wider: anything else costs a
// register move for each product.
template <typename C>
class Exchange {
  static constexpr int kColumnTiles = kKeyTile / 8;
  static constexpr int kReceivedTiles = (C::kOctets - C::kOwnedOctets) * kColumnTiles;
  static constexpr int kParkedTiles = C::kOwnedOctets * C::kParkedTiles;

 public:
  struct Answer {
    uint32_t halves[kThreadKeys / 2][kWarpSize];
    float factor[kWarpSize];
  };

  // A warp's answers take the place of the scores that it has read.
  union Box {
    float2 scores[std::max(kReceivedTiles + kParkedTiles, 1)][kWarpSize];
    Answer answers[C::kSlices > 1 ? C::kOwnedOctets : 1];
  };

  __device__ Exchange(Seat<C> seat, Box* boxes) : seat_(seat), boxes_(boxes) {}

  // The scores of the warp's own octets stay in `own`, unless they are parked.
  __device__ void send_scores(int octet, int tile, float2 scores, OctetScores (&own)[C::kOwnedOctets]) const {
    if (octet >= C::kOwnedOctets) {
      box(octet / C::kOwnedOctets).scores[(octet - C::kOwnedOctets) * kColumnTiles + tile][lane()] = scores;
    } else if (tile < C::kParkedTiles) {
      parked(octet, tile) = scores;
    } else {
      own[octet].of[2 * tile] = scores.x, own[octet].of[2 * tile + 1] = scores.y;
    }
  }

  // Sums in pairs. Addition commutes, so the result is the same whichever warp owns the row.
  __device__ void add_received_scores(int octet, OctetScores& scores) const {
    static_assert(C::kSlices == 1 || C::kSlices == 2 || C::kSlices == 4);
#pragma unroll
    for (int n = 0; n < kColumnTiles; ++n) {
      float2 sum = n < C::kParkedTiles ? parked(octet, n) : float2{scores.of[2 * n], scores.of[2 * n + 1]};
      if constexpr (C::kSlices >= 2) sum = add(sum, received(octet, n, 1));
      if constexpr (C::kSlices == 4) sum = add(sum, add(received(octet, n, 2), received(octet, n, 3)));
      scores.of[2 * n] = sum.x, scores.of[2 * n + 1] = sum.y;
    }
  }

  __device__ void send_weights(int octet, const OctetWeights& weights) const {
    if constexpr (C::kSlices > 1) {
#pragma unroll
      for (int n = 0; n < kThreadKeys / 2; ++n) answer(octet).halves[n][lane()] = weights.halves[n];
    }
  }

  // Those for 16 of the tile's keys, for every octet that the warp does not own.
  __device__ void receive_weights(int half, OctetWeights (&weights)[C::kOctets]) const {
#pragma unroll
    for (int octet = C::kOwnedOctets; octet < C::kOctets; ++octet) {
#pragma unroll
      for (int n = 2 * half; n < 2 * half + 2; ++n) weights[octet].halves[n] = answer(octet).halves[n][lane()];
    }
  }

  __device__ void send_factor(int octet, float value) const {
    if constexpr (C::kSlices > 1) answer(octet).factor[lane()] = value;
  }

  __device__ float receive_factor(int octet) const { return answer(octet).factor[lane()]; }

 private:
  // Explicit rounding keeps the compiler from fusing a scale into the owner's term alone.
  static __device__ float2 add(float2 a, float2 b) { return {__fadd_rn(a.x, b.x), __fadd_rn(a.y, b.y)}; }

  // Of the warp whose slice is this one's XOR `distance`.
  __device__ Box& box(int distance) const { return boxes_[seat_.warp ^ distance]; }

  __device__ float2 received(int octet, int tile, int distance) const {
    return box(0).scores[((distance - 1) * C::kOwnedOctets + octet) * kColumnTiles + tile][lane()];
  }

  __device__ float2& parked(int octet, int tile) const {
    return box(0).scores[kReceivedTiles + octet * C::kParkedTiles + tile][lane()];
  }

  __device__ Answer& answer(int octet) const { return box(octet / C::kOwnedOctets).answers[octet % C::kOwnedOctets]; }

  Seat<C> seat_;
  Box* boxes_;  // one for each warp
};

}  // namespace ampflash::cuda::flash
