#include "backend/devices.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <set>

#include "core/errors.h"

namespace ampflash {
namespace {

Device describe_host() {
  const int64_t total = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  Device host{"the host", true, total, total};
  // Unlike MemFree, MemAvailable includes the file cache that Linux would give up on demand.
  std::ifstream info("/proc/meminfo");
  std::string name;
  for (int64_t kibibytes = 0; info >> name >> kibibytes; info.ignore(std::numeric_limits<int>::max(), '\n')) {
    if (name == "MemAvailable:") host.free_bytes = kibibytes * 1024;
  }
  return host;
}

std::string name_of(int ordinal, const Card& card) { return concat("card ", ordinal, " (", card.name, ")"); }

}  // namespace

void check_cards(const std::vector<int>& ordinals, const std::vector<Card>& visible) {
  const std::set distinct(ordinals.begin(), ordinals.end());
  if (distinct.size() != 1 && distinct.size() != ordinals.size()) {
    throw Error("--devices must give every rank a card of its own, or all of them the same one");
  }
  for (const int ordinal : distinct) {
    if (ordinal < 0 || ordinal >= std::ssize(visible)) {
      throw Error(concat("--devices names card ", ordinal, ", but ", visible.size(), " can be seen, numbered from 0"));
    }
    if (visible[ordinal].compute_capability < kOldestCapability) {
      throw Error(name_of(ordinal, visible[ordinal]) +
                  " is older than Ampere; choose another with --devices, or pass --device cpu");
    }
  }
}

int common_multiprocessors(const std::vector<int>& ordinals, const std::vector<Card>& visible) {
  int fewest = std::numeric_limits<int>::max();
  for (const int ordinal : ordinals) fewest = std::min(fewest, visible.at(ordinal).multiprocessors);
  return fewest;
}

int64_t spare_bytes(int64_t used_bytes, bool drives_display, bool under_wsl) {
  constexpr int64_t kMiB = 1 << 20;
  // WSL2 gets the largest margin, since allocations there are known to fail while the driver still reports free memory.
  if (under_wsl) return 1536 * kMiB;
  // Leave 1 GiB free on a card that other programs use, since a desktop's usage varies from 0.5 to 1.3 GiB.
  // `used_bytes` includes our own CUDA context, which can exceed kContextBytes on a large card. So only usage more than
  // 256 MiB above kContextBytes is taken as a sign of other programs.
  const bool is_shared = drives_display || used_bytes > kContextBytes + 256 * kMiB;
  return is_shared ? 1024 * kMiB : 0;
}

std::vector<Device> describe_devices(const std::vector<int>& ordinals) {
  const std::set distinct(ordinals.begin(), ordinals.end());
  std::vector<Device> devices;
  if (distinct == std::set{kCpuDevice}) {
    devices.push_back(describe_host());
  } else {
    const std::vector<Card> visible = cards();
    check_cards(ordinals, visible);
    const bool under_wsl = access("/dev/dxg", F_OK) == 0;  // WSL2's GPU device, which containers see too
    for (const int ordinal : distinct) {
      const Card& card = visible[ordinal];
      const int64_t free = free_bytes(ordinal);
      devices.push_back({.name = name_of(ordinal, card),
                         .total_bytes = card.total_bytes,
                         .free_bytes = free,
                         .multiprocessors = common_multiprocessors(ordinals, visible),
                         .spare_bytes = spare_bytes(card.total_bytes - free, card.drives_display, under_wsl)});
    }
  }
  for (Device& device : devices) device.ranks = static_cast<int>(ordinals.size() / distinct.size());
  return devices;
}

Device idle_rtx_3090(int64_t total_bytes) {
  return {"the card", false, total_bytes, total_bytes - kContextBytes, kRtx3090Multiprocessors};
}

}  // namespace ampflash
