#pragma once

#include <vector>

#include "kernels/cpu/linear_band.h"

namespace ampflash::cpu {

// Dequantizes one band (kBandOutputs outputs, from `first_output` on) of a Codec::kGgml tile. weights[i] receives the
// band's weights for the tile's input i. For per-token int8, pass ggml_multiplier_factors() as `factors`, and each
// weight gets the value that it has after requantization to int8. Otherwise pass null.
void dequantize_ggml(const std::byte* tile, const GgmlFormat& format, int first_output, const float* factors,
                     Band* weights);

// For each output in the band that starts at `first_output`, the factor with which its weights are requantized to int8:
// multiplier_factor() (kernels/int8_per_token.h) of their largest magnitude.
std::vector<float> ggml_multiplier_factors(const Matrix& matrix, int first_output);

}  // namespace ampflash::cpu
