#pragma once

#include <cstdint>
#include <vector>

namespace ampflash {

// A block of the card's cache, or of the host's.
struct Place {
  int32_t block = 0;
  bool on_host = false;
};

// What must be copied before a step runs, in this order.
struct CacheMoves {
  struct Copy {
    Place from;
    Place to;
  };
  std::vector<Copy> copies;
  int host_blocks = 0;  // if these copies are the first to use some of the host's blocks: how many it needs now
};

}  // namespace ampflash
