#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace ampflash {

inline constexpr std::pair kOldestCapability{8, 0};  // Ampere

struct Card {
  std::string name;
  std::pair<int, int> compute_capability;
  int64_t total_bytes = 0;
  int multiprocessors = 0;
  double peak_bytes_per_second = 0;
};

// The newest CUDA that the driver runs, as 1000 * major + 10 * minor; 0 where there is no driver.
int driver_cuda_version();

// The visible CUDA cards, by ordinal. Throws, with the reason, when there is no usable driver.
std::vector<Card> cards();

// Makes the card this thread's current one.
int64_t free_bytes(int card);

}  // namespace ampflash
