#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace ampflash {

struct PeerCopy {
  bool direct = false;  // the driver granted peer access; otherwise it carries the bytes through host memory
  double seconds = 0;
  std::vector<std::byte> arrived;  // as read on the receiving card, where zeros stood before
};

// Some machines grant peer access, report each copy as done, and deliver nothing. On others this never returns, and it
// leaves peer access on, so it belongs in a process of its own. The two cards may be the same.
PeerCopy copy_between_cards(int source, int destination, std::span<const std::byte> data);

}  // namespace ampflash
