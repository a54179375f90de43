#pragma once

#include <random>

#include "kernels/round.h"

namespace ampflash {

// Simulates verifying a chain of `rows` tokens, whose drafts are each right with the chance `accuracy`.
inline Acceptance accept_chain(int rows, double accuracy, std::mt19937& random) {
  Acceptance acceptance{1};
  for (; acceptance.count < rows && std::bernoulli_distribution(accuracy)(random); ++acceptance.count)
    acceptance.rows[acceptance.count] = acceptance.count;
  return acceptance;
}

}  // namespace ampflash
