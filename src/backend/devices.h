// What the memory plan needs to know about the devices that the ranks will run on.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "backend/cards.h"

namespace ampflash {

inline constexpr int kCpuDevice = -1;

// The memory that a process's CUDA context takes on a card, before anything is allocated.
inline constexpr int64_t kContextBytes = 512 << 20;

struct Device {
  std::string name;
  bool is_host = false;
  int64_t total_bytes = 0;
  int64_t free_bytes = 0;
  int multiprocessors = 0;
  int ranks = 1;            // how many ranks share this device
  int64_t spare_bytes = 0;  // memory that the plan leaves free, in case other programs need more later
};

// `ordinals` has a CUDA ordinal for each rank. Throws unless those cards are visible, at least Ampere, and either all
// different or all the same.
void check_cards(const std::vector<int>& ordinals, const std::vector<Card>& visible);

// The smallest SM count among the cards. All ranks size their grids for this count, because the grid size affects a
// kernel's rounding, and a computation that every rank repeats must give the same bits on each.
int common_multiprocessors(const std::vector<int>& ordinals, const std::vector<Card>& visible);

// How much of a card's memory to leave free for other programs. `used_bytes` is the memory in use on the card right
// after our context was created.
int64_t spare_bytes(int64_t used_bytes, bool drives_display, bool under_wsl);

// Returns one Device for each distinct entry of `ordinals`, which has a CUDA ordinal for every rank, or kCpuDevice for
// every rank. Throws if `check_cards` rejects the cards.
std::vector<Device> describe_devices(const std::vector<int>& ordinals);

Device idle_rtx_3090(int64_t total_bytes);

}  // namespace ampflash
