#include "core/numbers.h"

#include <cuda_fp16.h>

namespace ampflash {

Fp16 to_fp16(float value) { return {__half_raw(__float2half_rn(value)).x}; }

}  // namespace ampflash
