#pragma once

#include <cstdint>
#include <vector>

namespace ampflash {

// The location of a KV cache block, in the card's memory or the host's.
struct Place {
  int32_t block = 0;
  bool on_host = false;

  bool operator==(const Place&) const = default;
};

// The block copies that must be made, in this order, before a step runs.
struct CacheMoves {
  struct Copy {
    Place from;
    Place to;

    bool operator==(const Copy&) const = default;
  };
  std::vector<Copy> copies;
  int host_blocks = 0;  // how many host blocks must exist before the copies run; 0 if no new ones are needed
};

}  // namespace ampflash
