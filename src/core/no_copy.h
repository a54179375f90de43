#pragma once

namespace ampflash {

// A base class that forbids copying and moving, for objects that own a resource or that others hold pointers into.
struct NoCopy {
  NoCopy() = default;
  NoCopy(const NoCopy&) = delete;
  NoCopy& operator=(const NoCopy&) = delete;
};

}  // namespace ampflash
