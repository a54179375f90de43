// Passes attention scores through shared memory among the warps that split a head's dimensions. Each warp has Q.K for
// its own slice only. Every octet (8 queries) has an owning warp, which adds up these partial scores and answers with
// the softmax weights. Lane i exchanges only with lane i of other warps, so there are no bank conflicts.
#pragma once

#include <type_traits>
#include <variant>

#include "kernels/cuda/attention/config.cuh"

namespace ampflash::cuda::flash {

// Of a tile's 32 keys, a thread holds the scores of eight: keys 8 * n + 2 * (lane % 4) + {0, 1}, for n = 0 to 3.
inline constexpr int kThreadKeys = kKeyTile / 4;

__device__ __forceinline__ int key_offset(int index) { return index / 2 * 8 + index % 2; }

struct OctetScores {
  float of[kThreadKeys];
};

struct OctetWeights {
  uint32_t halves[kThreadKeys / 2];  // 16-bit softmax weights, two in a word, ordered like OctetScores::of
};

// One warp's shared-memory reads and writes for exchanging Q.K scores and softmax weights with other warps. Access
// widths match the mma fragments' register layout, so that no register moves are needed.
template <typename C>
class Exchange {
  static constexpr int kColumnTiles = kKeyTile / 8;
  static constexpr int kReceivedTiles = (C::kOctets - C::kOwnedOctets) * kColumnTiles;
  static constexpr int kParkedTiles = C::kOwnedOctets * C::kParkedTiles;
  // How many octets one shared-memory access covers: two if a warp owns several octets, and otherwise one.
  static constexpr int kJoint = std::min(C::kOwnedOctets, 2);

 public:
  struct alignas(sizeof(uint4)) Answer {
    uint32_t halves[kThreadKeys / 2 / kJoint][kWarpSize][kJoint * kJoint];
    float factors[kWarpSize][kJoint];
  };

  // A warp's buffer in shared memory. Other warps write partial scores to it. The warp then overwrites them with its
  // answers: the softmax weights and the factors that rescale the output.
  union Box {
    float2 scores[std::max((kReceivedTiles + kParkedTiles) / kJoint, 1)][kWarpSize][kJoint];
    Answer answers[C::kSlices > 1 ? C::kOwnedOctets / kJoint : 1];
  };

  // Shared memory for exchanging or spilling scores: one buffer for each warp, or nothing if the kernel does neither.
  using Boxes = std::conditional_t<kReceivedTiles + kParkedTiles == 0, std::monostate, Box[C::kWarps]>;

  __device__ Exchange(Seat<C> seat, Boxes& boxes) : seat_(seat), boxes_(boxes) {}

  // Sends two partial scores to the warp that computes the softmax of `octet` (a group of 8 queries). Each warp numbers
  // the octets so that its own are those below kOwnedOctets. Their scores stay in `own`, or are spilled ("parked") to
  // shared memory if the kernel is short of registers.
  __device__ void send_scores(int octet, int tile, float2 scores, OctetScores (&own)[C::kOwnedOctets]) const {
    if (octet >= C::kOwnedOctets) {
      sent(box(octet / C::kOwnedOctets), octet - C::kOwnedOctets, tile) = scores;
    } else if (tile < C::kParkedTiles) {
      parked(octet, tile) = scores;
    } else {
      own[octet].of[2 * tile] = scores.x, own[octet].of[2 * tile + 1] = scores.y;
    }
  }

  // Adds up the partial Q.K scores of the (up to four) warps that split the head's dimensions. The terms are always
  // grouped as (warp 0 + warp 1) + (warp 2 + warp 3), so the result has the same bits whichever warp computes it.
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

  __device__ void send_weights(const OctetWeights (&weights)[C::kOctets]) const {
    if constexpr (C::kSlices > 1) {
#pragma unroll
      for (int n = 0; n < kThreadKeys / 2; ++n) {
#pragma unroll
        for (int octet = 0; octet < C::kOwnedOctets; ++octet) weight_word(octet, n) = weights[octet].halves[n];
      }
    }
  }

  // Reads the softmax weights that other warps computed, for the first or second 16 keys of the tile.
  __device__ void receive_weights(int half, OctetWeights (&weights)[C::kOctets]) const {
#pragma unroll
    for (int octet = C::kOwnedOctets; octet < C::kOctets; ++octet) {
#pragma unroll
      for (int n = 2 * half; n < 2 * half + 2; ++n) weights[octet].halves[n] = weight_word(octet, n);
    }
  }

  __device__ void send_factor(int octet, float value) const {
    if constexpr (C::kSlices > 1) answer(octet).factors[lane()][octet % kJoint] = value;
  }

  __device__ float receive_factor(int octet) const { return answer(octet).factors[lane()][octet % kJoint]; }

 private:
  // __fadd_rn stops the compiler from fusing the scaling of this warp's own partial score into this add. That score
  // would then be rounded differently from the ones that other warps send.
  static __device__ float2 add(float2 a, float2 b) { return {__fadd_rn(a.x, b.x), __fadd_rn(a.y, b.y)}; }

  // The shared-memory buffer of warp number `seat_.warp ^ distance`. box(0) is this warp's own.
  __device__ Box& box(int distance) const { return reinterpret_cast<Box*>(&boxes_)[seat_.warp ^ distance]; }

  // The place in the receiver's `box` for two partial scores of the `tile`-th group of 8 keys. The box has kOwnedOctets
  // slots for each sending warp. Here `octet` is the slot's index: ((sender ^ receiver) - 1) * kOwnedOctets + the
  // octet's index among those that the receiver owns.
  static __device__ float2& sent(Box& box, int octet, int tile) {
    return box.scores[octet / kJoint * kColumnTiles + tile][lane()][octet % kJoint];
  }

  __device__ float2 received(int octet, int tile, int distance) const {
    return sent(box(0), (distance - 1) * C::kOwnedOctets + octet, tile);
  }

  __device__ float2& parked(int octet, int tile) const {
    return box(0).scores[kReceivedTiles / kJoint + octet / kJoint * C::kParkedTiles + tile][lane()][octet % kJoint];
  }

  __device__ Answer& answer(int octet) const {
    return box(octet / C::kOwnedOctets).answers[octet % C::kOwnedOctets / kJoint];
  }

  __device__ uint32_t& weight_word(int octet, int n) const {
    return answer(octet).halves[n / kJoint][lane()][n % kJoint * kJoint + octet % kJoint];
  }

  Seat<C> seat_;
  Boxes& boxes_;
};

}  // namespace ampflash::cuda::flash
