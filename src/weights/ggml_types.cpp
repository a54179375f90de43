#include "weights/ggml_types.h"

#include <algorithm>

#include "weights/checkpoint.h"
#include "weights/ggml_readers.h"

namespace ampflash {

const GgmlType* find_ggml_type(std::string_view name) {
  const auto* found = std::ranges::find(ggml_readers::kTypes, name, &GgmlType::name);
  return found == ggml_readers::kTypes.end() ? nullptr : found;
}

float TensorView::ggml_number(int64_t row, int64_t column) const {
  return ggml->slab(address(row, 0), column / GgmlSlab::kInputs)
      .weight(ggml->format, static_cast<int>(column % GgmlSlab::kInputs));
}

}  // namespace ampflash
