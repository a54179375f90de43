// The sort keys by which an MoE router picks a row's best experts. The CPU and CUDA kernels both use them.
#pragma once

#include <bit>

#include "kernels/experts.h"

namespace ampflash {

static_assert(kMaxExperts == 256, "an expert's index fills a key's lowest byte");

// An integer that sorts like `score`, except that its lowest 8 bits hold 255 - expert. So a row's keys all differ, even
// if its scores are NaN, and the lower expert index wins a tie. The score keeps its top 24 bits, 8 more than a bf16.
AMPFLASH_HOST_DEVICE inline uint32_t expert_key(float score, int expert) {
  const auto bits = std::bit_cast<uint32_t>(score);
  return ((bits >> 31 != 0 ? ~bits : bits | 1U << 31) | 0xffU) - expert;
}

AMPFLASH_HOST_DEVICE inline int expert_of_key(uint32_t key) { return static_cast<int>(~key & 0xffU); }

AMPFLASH_HOST_DEVICE inline float score_of_key(uint32_t key) {
  return std::bit_cast<float>((key >> 31 != 0 ? key & ~(1U << 31) : ~key) & ~0xffU);
}

}  // namespace ampflash
