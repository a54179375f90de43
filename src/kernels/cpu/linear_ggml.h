#pragma once

#include <vector>

#include "kernels/cpu/linear_band.h"

namespace ampflash::cpu {

// Dequantizes a band's weights in a tile of Codec::kGgml, to weights[input]. If `factors` is not null, the weights are
// requantized for per-token int8 with those factors, one for each of the band's outputs.
void dequantize_ggml(const std::byte* tile, const GgmlFormat& format, int first_output, const float* factors,
                     Band* weights);

// The multiplier_factor() of each output in the band that starts at `first_output`.
std::vector<float> ggml_multiplier_factors(const Matrix& matrix, int first_output);

}  // namespace ampflash::cpu
