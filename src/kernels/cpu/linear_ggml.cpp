#include "kernels/cpu/linear_ggml.h"

#include "kernels/cpu/vectorised.h"
#include "kernels/int8_per_token.h"

namespace ampflash::cpu {
namespace {

// One quantization group's parameters for kLanes outputs: weight = level * scale + minimum, where the level is the
// integer that the weight's code stands for.
struct alignas(kLanes * 4) GroupLanes {
  Floats scales;
  Floats minimums;
  // Only for per-token int8 matmuls, which first requantize each level to int8 as GgmlFolding::code(level, multiplier,
  // addend). `scales` then holds each output's int8 scale, and `minimums` is 0.
  Integers multipliers;
  Integers addends;
};

[[gnu::always_inline]] inline void load_group(const std::byte* tile, const GgmlFormat& format, int output, int group,
                                              const float* factors, GroupLanes& lanes) {
  for (int lane = 0; lane < kLanes; ++lane) {
    GgmlGroup own = ggml_group(format, tile, output + lane, group);
    if (factors != nullptr) {
      const GgmlFolding folding(own, factors[lane]);
      lanes.multipliers[lane] = folding.multiplier;
      lanes.addends[lane] = folding.addend;
      own = {kMultiplierUnits / factors[lane]};
    }
    lanes.scales[lane] = own.scale;
    lanes.minimums[lane] = own.minimum;
  }
}

[[gnu::always_inline]] inline Words load_codes(const std::byte* tile, int plane, int output, int quarter) {
  using Four = std::array<uint32_t, 4>;
  const auto four = [&](int first) {
    return load<Four>(tile + plane * GgmlFormat::kPlaneBytes + 4 * GgmlFormat::index_of(first, quarter));
  };
  return std::bit_cast<Words>(std::array{four(output), four(output + 4)});
}

}  // namespace

AMPFLASH_VECTORISED void dequantize_ggml(const std::byte* tile, const GgmlFormat& format, int first_output,
                                         const float* factors, Band* weights) {
  std::array<int, 16> table{};
  for (int code = 0; code < 16; ++code) table[code] = format.level(code);
  for (int group = 0; group < format.groups(); ++group) {
    GroupLanes groups[kBandVectors];
    for (int vector = 0; vector < kBandVectors; ++vector) {
      load_group(tile, format, first_output + vector * kLanes, group,
                 factors == nullptr ? nullptr : factors + vector * kLanes, groups[vector]);
    }
    for (int input = group * format.group_size(); input < (group + 1) * format.group_size(); ++input) {
      const GgmlFormat::CodePlace place = format.place_of(input);
      for (int vector = 0; vector < kBandVectors; ++vector) {
        const int output = first_output + vector * kLanes;
        const Words codes = format.code_at(place, load_codes(tile, place.plane, output, place.quarter),
                                           load_codes(tile, format.planes() - 1, output, place.quarter));
        Integers levels = std::bit_cast<Integers>(codes) - format.zero();
        for (int lane = 0; lane < kLanes && format.has_table; ++lane) levels[lane] = table[codes[lane]];
        const GroupLanes& own = groups[vector];
        if (factors != nullptr) levels = GgmlFolding::code(levels, own.multipliers, own.addends);
        weights[input].at[vector] = __builtin_convertvector(levels, Floats) * own.scales + own.minimums;
      }
    }
  }
}

std::vector<float> ggml_multiplier_factors(const Matrix& matrix, int first_output) {
  const GgmlFormat& format = matrix.format.ggml;
  std::vector<float> factors(kBandOutputs);
  for (int step = 0; step < matrix.steps(); ++step) {
    const std::byte* tile = matrix.tile(first_output / kStripOutputs, step);
    for (int i = 0; i < kBandOutputs * format.groups(); ++i) {
      const GgmlGroup group =
          ggml_group(format, tile, first_output % kStripOutputs + i % kBandOutputs, i / kBandOutputs);
      factors[i % kBandOutputs] = std::max(factors[i % kBandOutputs], group_peak(format, group));
    }
  }
  std::ranges::transform(factors, factors.begin(), multiplier_factor);
  return factors;
}

}  // namespace ampflash::cpu
