#pragma once

#include <vector>

#include "kernels/round.h"

namespace ampflash {

using Tokens = std::vector<TokenId>;

inline Tokens operator+(Tokens start, const Tokens& rest) {
  start.insert(start.end(), rest.begin(), rest.end());
  return start;
}

}  // namespace ampflash
