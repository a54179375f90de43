#include "kernels/cpu/attention_codecs.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "core/numbers.h"
#include "kernels/cache_codes.h"
#include "kernels/cpu/attention.h"
#include "kernels/matrix.h"

namespace ampflash::cpu {
namespace {

template <typename Strided>
int64_t offset_of(const Strided& tensor, const CacheSlot& slot) {
  return slot.page * tensor.page_stride + slot.token * tensor.token_stride + slot.head * tensor.head_stride;
}

float peak_of(std::span<const float> values) {
  float peak = 0;
  for (const float value : values) peak = std::max(peak, std::fabs(value));
  return peak;
}

void decode_int4(const uint8_t* nibbles, const float* scale_words, std::span<float> values) {
  for (size_t first = 0; first < values.size(); first += 8) {
    uint32_t word = 0;
    uint32_t scale_word = 0;
    std::memcpy(&word, nibbles + first / 2, sizeof(word));
    std::memcpy(&scale_word, scale_words + first / kInt4WordDims, sizeof(scale_word));
    const int multiplier = int4_multiplier(scale_word, static_cast<int>(first / kInt4GroupDims % kInt4WordGroups));
    const auto codes = std::bit_cast<std::array<int8_t, 8>>(
        std::array{int4_codes(word, multiplier), int4_codes(word >> 4, multiplier)});
    for (size_t i = 0; i < codes.size(); ++i) values[first + i] = static_cast<float>(codes[i]) * int4_scale(scale_word);
  }
}

float best_multiplier(std::span<const float> levels) {
  const auto [least, most] = std::ranges::minmax(levels);
  float best = 1;
  float best_error = INFINITY;
  for (int candidate = 0; candidate < kInt4Candidates; ++candidate) {
    const float multiplier = int4_candidate(least, most, candidate);
    float error = 0;
    for (const float level : levels) {
      const float miss = int4_step(level * (1 / multiplier)) * multiplier - level;
      error += miss * miss;
    }
    if (error < best_error) {
      best = multiplier;
      best_error = error;
    }
  }
  return best;
}

void encode_int4(std::span<const float> values, uint8_t* nibbles, float* scale_words) {
  std::array<uint32_t, kMaxHeadDim / 8> words{};
  std::array<uint32_t, kMaxHeadDim / kInt4WordDims> scales{};
  const float inverse = 1 / int4_first_scale(peak_of(values));
  float squares = 0;
  float products = 0;
  for (int first = 0; first < std::ssize(values); first += kInt4GroupDims) {
    std::array<float, kInt4GroupDims> levels;
    for (int i = 0; i < kInt4GroupDims; ++i) levels[i] = values[first + i] * inverse;
    const float multiplier = best_multiplier(levels);
    scales[first / kInt4WordDims] |= int4_multiplier_bits(multiplier, first / kInt4GroupDims);
    for (int dim = first; dim < first + kInt4GroupDims; ++dim) {
      const float step = int4_step(levels[dim - first] * (1 / multiplier));
      words[dim / 8] |= int4_nibble_bits(step, dim);
      squares += values[dim] * values[dim];
      products += values[dim] * step * multiplier;
    }
  }
  for (uint32_t& word : scales) word |= int4_scale_bits(squares, products);
  std::memcpy(nibbles, words.data(), values.size() / 2);
  std::memcpy(scale_words, scales.data(), values.size() / kInt4WordDims * sizeof(uint32_t));
}

}  // namespace

void widen(const uint16_t* source, HalfType type, std::span<float> values) {
  if (type == HalfType::kBf16) {
    for (size_t i = 0; i < values.size(); ++i) values[i] = to_float(Bf16{source[i]});
  } else {
    for (size_t i = 0; i < values.size(); ++i) values[i] = to_float(Fp16{source[i]});
  }
}

void read_cached(const PagedTensor& tensor, const PagedScales& scales, CacheCodec codec, HalfType type,
                 const CacheSlot& slot, std::span<float> values) {
  if (!is_scaled(codec)) {
    widen(static_cast<const uint16_t*>(tensor.data) + offset_of(tensor, slot), type, values);
    return;
  }
  const uint8_t* bytes = static_cast<const uint8_t*>(tensor.data) + offset_of(tensor, slot);
  const float* head_scales = scales.data + offset_of(scales, slot);
  const auto dequantize = [&, scale = *head_scales](auto level_of) {
    std::transform(bytes, bytes + values.size(), values.begin(), [&](uint8_t byte) { return level_of(byte) * scale; });
  };
  switch (codec) {
    case CacheCodec::kInt8:
      dequantize([](uint8_t byte) { return static_cast<float>(static_cast<int8_t>(byte)); });
      break;
    case CacheCodec::kFp8:
      dequantize([](uint8_t byte) { return fp8_level(byte) * kFp8Divisor; });
      break;
    case CacheCodec::kInt4:
      decode_int4(bytes, head_scales, values);
      break;
    case CacheCodec::kHalf:
      break;
  }
}

void write_cached(const PagedTensor& tensor, const PagedScales& scales, CacheCodec codec, HalfType type,
                  const CacheSlot& slot, std::span<const uint16_t> source) {
  if (!is_scaled(codec)) {
    std::ranges::copy(source, static_cast<uint16_t*>(tensor.data) + offset_of(tensor, slot));
    return;
  }
  std::array<float, kMaxHeadDim> storage;
  const std::span values(storage.data(), source.size());
  widen(source.data(), type, values);
  float& scale = scales.data[offset_of(scales, slot)];
  uint8_t* bytes = static_cast<uint8_t*>(tensor.data) + offset_of(tensor, slot);
  if (codec == CacheCodec::kInt4) {
    encode_int4(values, bytes, &scale);
    return;
  }
  if (scales.per_token()) scale = cache_scale(codec, peak_of(values));
  for (size_t i = 0; i < values.size(); ++i) bytes[i] = cache_code(codec, scale == 0 ? 0 : values[i] / scale);
}

void write_attention_cache(const CacheWriteArgs& args) {
  const PagedCache& cache = args.cache;
  check_int4_cache(cache, args.head_dim);
  const auto value_dims = static_cast<size_t>(args.head_dim);
  const size_t key_dims = cache.compact_keys ? kCompactKeyDims : value_dims;
  for (int row = 0; row < args.rows; ++row) {
    if (args.slots[row] < 0) continue;
    for (int head = 0; head < args.kv_heads; ++head) {
      const CacheSlot slot{args.slots[row] / cache.table.page_tokens, args.slots[row] % cache.table.page_tokens, head};
      const auto* key = static_cast<const uint16_t*>(args.k) + row * args.k_row_stride + head * args.k_head_stride;
      const auto* value = static_cast<const uint16_t*>(args.v) + row * args.v_row_stride + head * args.v_head_stride;
      write_cached(cache.k, cache.k_scales, cache.codec, args.type, slot, {key, key_dims});
      write_cached(cache.v, cache.v_scales, cache.codec, args.type, slot, {value, value_dims});
    }
  }
}

}  // namespace ampflash::cpu
