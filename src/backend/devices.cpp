#include "backend/devices.h"

#include <unistd.h>

#include <fstream>
#include <limits>
#include <set>

#include "backend/cards.h"
#include "core/errors.h"

namespace ampflash {
namespace {

Device describe_host() {
  const int64_t total = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  Device host{"the host", true, total, total};
  // Unlike the count of free pages, this includes the file cache that the kernel would give up.
  std::ifstream info("/proc/meminfo");
  std::string name;
  for (int64_t kibibytes = 0; info >> name >> kibibytes; info.ignore(std::numeric_limits<int>::max(), '\n')) {
    if (name == "MemAvailable:") host.free_bytes = kibibytes * 1024;
  }
  return host;
}

Device describe_card(int ordinal) {
  const std::vector<Card> visible = cards();
  if (ordinal < 0 || ordinal >= std::ssize(visible)) {
    throw Error(concat("there is no card ", ordinal, ": ", visible.size(), " are visible; check --devices"));
  }
  const Card& card = visible[ordinal];
  const std::string name = concat("card ", ordinal, " (", card.name, ")");
  if (card.compute_capability.first < 8) throw Error(name + " is older than Ampere; try --device cpu");
  return {name, false, card.total_bytes, free_bytes(ordinal), card.multiprocessors};
}

}  // namespace

std::vector<Device> describe_devices(const std::vector<int>& ordinals) {
  const std::set distinct(ordinals.begin(), ordinals.end());
  if (distinct.size() != 1 && (distinct.size() != ordinals.size() || distinct.contains(kCpuDevice))) {
    throw Error("--devices must give every rank a card of its own, or all of them the same one");
  }
  std::vector<Device> devices;
  for (const int ordinal : distinct) {
    devices.push_back(ordinal == kCpuDevice ? describe_host() : describe_card(ordinal));
    devices.back().ranks = static_cast<int>(ordinals.size() / distinct.size());
  }
  return devices;
}

Device idle_rtx_3090(int64_t total_bytes) {
  constexpr int kMultiprocessors = 82;
  return {"the card", false, total_bytes, total_bytes - kContextBytes, kMultiprocessors};
}

}  // namespace ampflash
