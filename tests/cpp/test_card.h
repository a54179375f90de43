// What the AMPFLASH_TEST_* variables say about the card that the C++ tests use.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <string>
#include <string_view>

namespace ampflash {

// For a test that finds no card. It skips the test, or fails it under
// AMPFLASH_TEST_NEEDS_CARD=1, so that a machine whose driver is broken cannot pass by skipping.
inline void report_no_card() {
  const char* needed = std::getenv("AMPFLASH_TEST_NEEDS_CARD");
  if (needed != nullptr && std::string_view(needed) == "1") FAIL() << "no CUDA card, and AMPFLASH_TEST_NEEDS_CARD is 1";
  GTEST_SKIP() << "no CUDA card";
}

// The number of SMs that a test plans for when it imitates another card: by default an RTX 3090's.
inline int planned_multiprocessors() {
  const char* count = std::getenv("AMPFLASH_TEST_MULTIPROCESSORS");
  return count != nullptr ? std::stoi(count) : 82;
}

}  // namespace ampflash

#define END_FOR_LACK_OF_A_CARD() return ampflash::report_no_card()
