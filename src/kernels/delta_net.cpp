#include "kernels/delta_net.h"

namespace ampflash {

size_t delta_net_workspace_bytes(DeltaNetShape shape, int max_rows, int /*max_prompts*/) {
  return sizeof(float) * max_rows * shape.value_width();
}

}  // namespace ampflash
