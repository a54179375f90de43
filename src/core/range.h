#pragma once

namespace ampflash {

// `count` consecutive indices, from `first` on.
struct Range {
  int first = 0;
  int count = 0;
};

}  // namespace ampflash
