#include "weights/arrangement.h"

#include <algorithm>
#include <numeric>

#include "weights/ggml_packing.h"
#include "weights/ggml_types.h"

namespace ampflash {
namespace {

using Modules = std::span<const StoredLinear* const>;

// Whether int4 weights convert to this codec exactly. Bf16 has no scales, so it would round each code * scale.
bool holds_int4(Codec codec) {
  switch (codec) {
    case Codec::kInt4:
    case Codec::kInt8:
    case Codec::kFp8:
      return true;
    case Codec::kBf16:
    case Codec::kGgml:
      break;
  }
  return false;
}

// The narrowest weight type that holds all the modules' weights. Int4 widens to int8 or FP8. Int8 and FP8 cannot hold
// each other's values, so together they become bf16.
Codec common_codec(Modules modules) {
  Codec common = Codec::kInt4;
  for (const StoredLinear* module : modules) {
    if (module->codec() == Codec::kGgml) return Codec::kBf16;
    if (module->codec() == Codec::kInt4 || module->codec() == common) continue;
    common = common == Codec::kInt4 && holds_int4(module->codec()) ? module->codec() : Codec::kBf16;
  }
  return common;
}

bool are_ggml_in_one_order(const StoredLinear& first, const StoredLinear& second) {
  return first.ggml() != nullptr && second.ggml() != nullptr &&
         std::ranges::equal(first.ggml()->column_order.runs, second.ggml()->column_order.runs);
}

// Whether tiles in the ggml type of `wide` can hold the weights of `narrow` exactly. For example, Q5_K tiles can hold
// Q4_K weights. Both modules must also have the same column order.
bool holds_ggml(const StoredLinear& wide, const StoredLinear& narrow) {
  if (!are_ggml_in_one_order(wide, narrow)) return false;
  const GgmlFormat& tiles = wide.ggml()->ggml->format;
  const GgmlFormat& weights = narrow.ggml()->ggml->format;
  return tiles == weights || (tiles.two_levels == weights.two_levels && tiles.has_minimums == weights.has_minimums &&
                              !tiles.has_table && tiles.reach >= weights.reach);
}

// The quantization group sizes that the matmul kernels support, largest first.
std::vector<int> group_sizes(Codec codec, bool has_zeros) {
  switch (codec) {
    case Codec::kInt4:
      return {128, 64, 32};
    case Codec::kInt8:
      return has_zeros ? std::vector{32} : std::vector{64, 32};
    case Codec::kFp8:
      return {64};
    case Codec::kBf16:
    case Codec::kGgml:
      break;
  }
  return {};
}

std::vector<MatrixFormat> formats_for(Modules modules, Codec codec) {
  const bool has_zeros = std::ranges::any_of(modules, [&](const StoredLinear* module) {
    return module->codec() == codec && module->quantized()->has_zeros();
  });
  const bool bf16_scales =
      std::ranges::all_of(modules, [](const StoredLinear* module) { return module->quantized()->has_bf16_scales(); });
  std::vector<MatrixFormat> formats;
  for (const int size : group_sizes(codec, has_zeros)) formats.push_back({codec, size, has_zeros, bf16_scales});
  return formats;
}

// Partitions the input channels into sets, such that the channels of a set share a quantization group in every module.
// Under act-order (GPTQ's desc_act), a group's channels are scattered, and the fused modules may group them
// differently.
std::vector<std::vector<int32_t>> common_groups(Modules modules, Range inputs) {
  std::vector<std::vector<int32_t>> groups(1, std::vector<int32_t>(inputs.count));
  std::iota(groups[0].begin(), groups[0].end(), 0);
  for (const StoredLinear* module : modules) {
    const auto group_of = [&](int input) { return module->quantized()->group_of(inputs.first + input); };
    std::vector<std::vector<int32_t>> finer;
    for (std::vector<int32_t>& group : groups) {
      std::ranges::stable_sort(group, {}, group_of);
      for (size_t i = 0; i < group.size(); ++i) {
        if (i == 0 || group_of(group[i]) != group_of(group[i - 1])) finer.emplace_back();
        finer.back().push_back(group[i]);
      }
    }
    groups = std::move(finer);
  }
  return groups;
}

// Lists the input channels group by group. The kernels need groups of exactly `group_size` channels, but under
// act-order a rank's shard holds an arbitrary part of each of the checkpoint's groups. So each part is padded with
// kNoInput to a multiple of `group_size`.
std::vector<int32_t> padded_order(const std::vector<std::vector<int32_t>>& groups, int group_size) {
  std::vector<int32_t> order;
  for (const std::vector<int32_t>& group : groups) {
    order.insert(order.end(), group.begin(), group.end());
    order.resize(round_up<size_t>(order.size(), group_size), kNoInput);
  }
  return order;
}

size_t strip_bytes(const Arrangement& arrangement, Range inputs) {
  return Matrix{.inputs = inputs.count,
                .format = arrangement.format,
                .ordered_inputs = static_cast<int>(arrangement.order.size())}
      .strip_bytes();
}

}  // namespace

bool keeps_ggml_type(const StoredLinear& module, Codec widest) {
  return module.ggml() != nullptr && module.bits() <= MatrixFormat{widest}.bits();
}

bool have_one_ggml_type(const StoredLinear& first, const StoredLinear& second) {
  return are_ggml_in_one_order(first, second) && first.ggml()->ggml == second.ggml()->ggml;
}

Arrangement arrange(Modules modules, Range inputs, Codec widest, Q40As q4_0) {
  return arrange_alike({&modules, 1}, inputs, widest, q4_0)[0];
}

std::vector<Arrangement> arrange_alike(std::span<const Modules> matrices, Range inputs, Codec widest, Q40As q4_0) {
  const auto for_all = [&](const Arrangement& arrangement) { return std::vector(matrices.size(), arrangement); };
  std::vector<const StoredLinear*> modules;
  for (const Modules own : matrices) modules.insert(modules.end(), own.begin(), own.end());
  const StoredLinear& richest = *std::ranges::max(modules, {}, [](const StoredLinear* module) {
    return module->ggml() != nullptr ? module->ggml()->ggml->format.reach : 0;
  });
  const auto is_held = [&](const StoredLinear* module) { return holds_ggml(richest, *module); };
  if (keeps_ggml_type(richest, widest) && std::ranges::all_of(modules, is_held))
    return for_all(arrange_ggml(*richest.ggml(), inputs, q4_0));
  const auto has_large_blocks = [&](const StoredLinear* module) {
    return are_ggml_in_one_order(richest, *module) && module->ggml()->ggml->format.two_levels;
  };
  // Experts (several `matrices`) that mix types such as Q4_K and Q6_K need one format, so each weight is stored as a
  // sum of two Q6_K weights. Dense matrices do not need this: MatrixRecipe divides them into a section for each type.
  if (matrices.size() > 1 && widest == Codec::kBf16 && std::ranges::all_of(modules, has_large_blocks))
    return for_all(arrange_as_two_terms(*richest.ggml(), inputs));
  std::vector<Arrangement> best = for_all({rounded_format(widest)});
  const Codec codec = common_codec(modules);
  if (codec == Codec::kBf16 || MatrixFormat{codec}.bits() > best[0].format.bits()) return best;
  // Pick the largest group size that the kernels support and that divides the checkpoint's group size. If it is smaller
  // than the checkpoint's, each stored scale is repeated for several groups.
  const std::vector<MatrixFormat> formats = formats_for(modules, codec);
  for (const MatrixFormat& format : formats) {
    const auto fits = [&](const StoredLinear* module) {
      return module->quantized()->has_runs_of(format.group_size, inputs.first);
    };
    if (std::ranges::all_of(modules, fits)) return for_all({format, true});
  }
  std::vector<std::vector<std::vector<int32_t>>> groups;
  for (const Modules own : matrices) groups.push_back(common_groups(own, inputs));
  size_t fewest_bytes = strip_bytes({rounded_format(Codec::kBf16)}, inputs);
  for (const MatrixFormat& format : formats) {
    std::vector<Arrangement> sorted = for_all({format, true});
    size_t longest = 0;
    for (size_t index = 0; index < sorted.size(); ++index) {
      sorted[index].order = padded_order(groups[index], format.group_size);
      longest = std::max(longest, sorted[index].order.size());
    }
    for (Arrangement& each : sorted) each.order.resize(longest, kNoInput);
    if (const size_t bytes = strip_bytes(sorted[0], inputs); bytes < fewest_bytes) {
      fewest_bytes = bytes;
      best = std::move(sorted);
    }
  }
  return best;
}

}  // namespace ampflash
