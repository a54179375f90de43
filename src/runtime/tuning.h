#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "models/pass.h"

namespace ampflash {

// The name of each precision mode, as it appears in logs and in the keys of Measurements.
const char* name_of(Arithmetic arithmetic);
std::string name_of(const AttentionShortcuts& shortcuts);
std::string name_of(const Shortcuts& shortcuts);

struct Tuning {
  Shortcuts rounds;
  Shortcuts prefill;
  bool fuses_matmuls = false;  // in decoding, consecutive matmuls and norms may run as one kernel
};

// Autotuning's results by name: times in seconds, and KL divergences. The Python side saves them, so that the next
// start need not measure them again.
using Measurements = std::map<std::string, double>;

// python/ampflash/specs/engine.py explains the fields.
struct AutotuneSpec {
  std::optional<Arithmetic> rounds = Arithmetic::kBf16;  // empty: autotuning chooses
  std::optional<Arithmetic> prefill = Arithmetic::kBf16;
  AttentionShortcuts attention;
  bool checks_tables = false;
  bool skips_checks = false;
  bool only_checks = false;
  double max_divergence = 0;
  std::vector<std::vector<TokenId>> prompts;
  std::vector<std::vector<TokenId>> long_prompts;
  std::vector<TokenId> stop_tokens;
  Measurements known;
};

}  // namespace ampflash
