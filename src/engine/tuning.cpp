#include "engine/tuning.h"

#include "core/errors.h"

namespace ampflash {

const char* name_of(Arithmetic arithmetic) {
  return arithmetic == Arithmetic::kBf16 ? "bf16" : arithmetic == Arithmetic::kFp16 ? "fp16" : "int8";
}

std::string name_of(const AttentionShortcuts& shortcuts) {
  return concat(shortcuts.int8_scores ? "int8" : "bf16", " scores and ", shortcuts.fp16_value_sums ? "fp16" : "fp32",
                " value sums");
}

std::string name_of(const Shortcuts& shortcuts) {
  return concat(name_of(shortcuts.products), " products, ", name_of(shortcuts.attention));
}

}  // namespace ampflash
