#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace ampflash {

inline constexpr std::pair kOldestCapability{8, 0};  // Ampere

// An RTX 3090's memory and SM count, as CUDA reports them. The driver keeps the rest of the 24 GiB.
inline constexpr int64_t kRtx3090Bytes = int64_t{24126} << 20;
inline constexpr int kRtx3090Multiprocessors = 82;

struct Card {
  std::string name;
  std::pair<int, int> compute_capability;
  int64_t total_bytes = 0;
  int multiprocessors = 0;
  double peak_bytes_per_second = 0;
  bool drives_display = false;
};

// The newest CUDA version that the driver supports, as 1000 * major + 10 * minor; 0 if there is no driver.
int driver_cuda_version();

// Caps the card's memory and SM count at an RTX 3090's, and renames the card, so that its saved autotuning results are
// not mixed up with those of the unlimited card.
Card limited_to_rtx_3090(Card card);

// The visible CUDA cards, indexed by ordinal. Throws, with the reason, if there is no usable driver. With
// AMPFLASH_EMULATE_RTX_3090=1 in the environment, this and `free_bytes` report no more memory or SMs than an RTX 3090
// has.
std::vector<Card> cards();

// The card's PCI address, such as 0000:01:00.0. Use it to name the card to NVML and nvidia-smi, whose ordinals may
// differ from CUDA's.
std::string pci_address(int card);

// As a side effect, makes the card this thread's current CUDA device.
int64_t free_bytes(int card);

}  // namespace ampflash
