// One reader for each of ggml's block types, which returns slab `index` (32 consecutive weights) of a block. The
// readers are in a header so that the repacking loop can inline them.
#pragma once

#include <cstring>

#include "weights/ggml_types.h"

namespace ampflash::ggml_readers {

// IQ3_S's codebook. An entry holds the magnitudes of four weights as four octal digits, with the first weight's in the
// lowest digit. A digit d means the magnitude 2d + 1.
inline constexpr std::array<uint16_t, 512> kIq3Quadruples{
    00000, 00001, 00002, 00005, 00007, 00010, 00011, 00012, 00014, 00016, 00020, 00021, 00025, 00033, 00040, 00042,
    00045, 00047, 00051, 00053, 00060, 00062, 00071, 00074, 00077, 00100, 00101, 00102, 00104, 00110, 00111, 00115,
    00120, 00123, 00127, 00131, 00135, 00144, 00161, 00165, 00172, 00200, 00201, 00205, 00207, 00210, 00213, 00216,
    00221, 00225, 00230, 00234, 00242, 00245, 00247, 00251, 00253, 00270, 00273, 00303, 00311, 00315, 00320, 00322,
    00331, 00333, 00336, 00344, 00350, 00352, 00367, 00371, 00375, 00400, 00413, 00417, 00421, 00424, 00432, 00440,
    00443, 00451, 00470, 00502, 00504, 00520, 00522, 00526, 00533, 00541, 00545, 00547, 00566, 00573, 00606, 00611,
    00613, 00631, 00652, 00671, 00700, 00702, 00704, 00720, 00722, 00726, 00733, 00750, 00754, 01000, 01001, 01002,
    01004, 01010, 01011, 01013, 01015, 01017, 01020, 01022, 01031, 01034, 01036, 01054, 01056, 01061, 01072, 01100,
    01101, 01103, 01106, 01110, 01114, 01121, 01130, 01133, 01141, 01150, 01152, 01170, 01176, 01200, 01212, 01215,
    01217, 01220, 01224, 01232, 01240, 01243, 01255, 01260, 01272, 01301, 01304, 01307, 01310, 01313, 01321, 01327,
    01330, 01334, 01341, 01362, 01370, 01403, 01405, 01412, 01414, 01431, 01433, 01442, 01446, 01450, 01454, 01501,
    01510, 01513, 01521, 01530, 01532, 01551, 01620, 01624, 01627, 01644, 01646, 01701, 01703, 01710, 01712, 01721,
    01735, 01741, 01762, 01770, 02000, 02001, 02003, 02005, 02007, 02010, 02012, 02014, 02016, 02021, 02023, 02027,
    02030, 02032, 02041, 02043, 02045, 02050, 02052, 02067, 02070, 02073, 02075, 02100, 02102, 02110, 02113, 02117,
    02122, 02125, 02131, 02134, 02142, 02151, 02201, 02204, 02207, 02221, 02223, 02230, 02237, 02241, 02253, 02257,
    02271, 02274, 02300, 02302, 02305, 02311, 02322, 02324, 02331, 02333, 02342, 02350, 02366, 02401, 02407, 02420,
    02423, 02432, 02435, 02441, 02472, 02475, 02504, 02511, 02522, 02537, 02540, 02553, 02570, 02600, 02602, 02607,
    02621, 02655, 02661, 02705, 02711, 02726, 02730, 02743, 02750, 03002, 03011, 03013, 03015, 03017, 03022, 03031,
    03033, 03035, 03042, 03044, 03047, 03051, 03063, 03071, 03101, 03103, 03105, 03114, 03121, 03123, 03140, 03160,
    03172, 03176, 03200, 03212, 03220, 03232, 03234, 03250, 03301, 03310, 03314, 03321, 03323, 03327, 03330, 03341,
    03343, 03347, 03355, 03373, 03403, 03411, 03416, 03422, 03431, 03452, 03460, 03464, 03501, 03510, 03512, 03525,
    03532, 03544, 03556, 03573, 03616, 03641, 03701, 03703, 03720, 03722, 03735, 04000, 04004, 04012, 04020, 04024,
    04027, 04032, 04041, 04050, 04070, 04102, 04107, 04111, 04113, 04122, 04130, 04135, 04143, 04151, 04155, 04201,
    04203, 04210, 04215, 04221, 04233, 04240, 04257, 04262, 04270, 04304, 04311, 04313, 04320, 04322, 04331, 04335,
    04400, 04402, 04424, 04437, 04440, 04471, 04505, 04507, 04521, 04562, 04613, 04634, 04660, 04710, 04715, 04730,
    04743, 04751, 05002, 05010, 05014, 05022, 05040, 05044, 05047, 05052, 05066, 05074, 05101, 05103, 05105, 05112,
    05121, 05132, 05172, 05200, 05211, 05223, 05230, 05236, 05253, 05302, 05307, 05310, 05327, 05344, 05351, 05365,
    05373, 05401, 05404, 05420, 05432, 05446, 05512, 05526, 05551, 05553, 05642, 05702, 05704, 05722, 06011, 06013,
    06015, 06031, 06033, 06060, 06100, 06120, 06127, 06164, 06212, 06234, 06242, 06255, 06262, 06270, 06300, 06314,
    06321, 06340, 06425, 06443, 06462, 06500, 06503, 06534, 06560, 06605, 06640, 06711, 06713, 07000, 07004, 07007,
    07020, 07022, 07036, 07040, 07054, 07062, 07102, 07111, 07124, 07143, 07145, 07201, 07204, 07210, 07216, 07221,
    07230, 07251, 07302, 07332, 07335, 07353, 07401, 07405, 07413, 07420, 07450, 07522, 07542, 07602, 07631, 07700};

template <typename T>
T load(const uint8_t* source) {
  T value;
  std::memcpy(&value, source, sizeof(T));
  return value;
}

// Extracts bits [shift, shift + width) from each of 16 bytes.
inline Codes16 fields(const uint8_t* bytes, int shift, int width) {
  using Pairs = uint16_t __attribute__((vector_size(16)));  // x86 cannot shift single bytes
  return std::bit_cast<Codes16>(load<Pairs>(bytes) >> shift) & static_cast<uint8_t>((1 << width) - 1);
}

// Reads 32 four-bit codes from 16 bytes: codes 0 to 15 from the low nibbles, and codes 16 to 31 from the high ones.
inline std::array<Codes16, 2> nibbles(const uint8_t* bytes) { return {fields(bytes, 0, 4), fields(bytes, 4, 4)}; }

// Reads 32 five-bit codes. The first 4 bytes hold each code's top bit, and the next 16 the rest, as for nibbles().
inline std::array<Codes16, 2> five_bit_codes(const uint8_t* bytes) {
  using Eights = uint64_t __attribute__((vector_size(16)));
  std::array codes = nibbles(bytes + 4);
  for (int half = 0; half < 2; ++half) {
    constexpr uint64_t kEachByte = 0x0101010101010101;
    const Eights own_bits = Eights{bytes[2 * half] * kEachByte, bytes[2 * half + 1] * kEachByte} & 0x8040201008040201;
    codes[half] |= std::bit_cast<Codes16>(std::bit_cast<Codes16>(own_bits) != 0) & 16;
  }
  return codes;
}

inline GgmlSlab read_q4_0(const uint8_t* block, int /*index*/) { return {nibbles(block + 2), load<Fp16>(block)}; }

inline GgmlSlab read_q4_1(const uint8_t* block, int /*index*/) {
  return {nibbles(block + 4), load<Fp16>(block), load<Fp16>(block + 2)};
}

inline GgmlSlab read_q5_0(const uint8_t* block, int /*index*/) {
  return {five_bit_codes(block + 2), load<Fp16>(block)};
}

inline GgmlSlab read_q5_1(const uint8_t* block, int /*index*/) {
  return {five_bit_codes(block + 4), load<Fp16>(block), load<Fp16>(block + 2)};
}

inline GgmlSlab read_q8_0(const uint8_t* block, int /*index*/) {
  return {{load<Codes16>(block + 2) ^ 0x80, load<Codes16>(block + 18) ^ 0x80}, load<Fp16>(block)};
}

// Reads what Q4_K and Q5_K have in common. Their blocks start with an fp16 scale, an fp16 minimum, and 12 bytes that
// hold a 6-bit scale factor and minimum factor for each of the eight slabs. `codes` points to the codes' low four bits.
// ggml subtracts the minimum but GgmlSlab adds it, so its sign is flipped.
inline GgmlSlab read_k_nibbles(const uint8_t* block, const uint8_t* codes, int index) {
  const auto factor = [factors = block + 4, index](int kind) {
    const uint8_t byte = factors[4 * kind + index % 4];
    return index < 4 ? byte & 63 : (factors[4 + index] >> (4 * kind) & 15) | byte >> 6 << 4;
  };
  const uint8_t* own = codes + index / 2 * 32;
  return {{fields(own, index % 2 * 4, 4), fields(own + 16, index % 2 * 4, 4)},
          load<Fp16>(block),
          Fp16{static_cast<uint16_t>(load<uint16_t>(block + 2) ^ 0x8000U)},
          {static_cast<int8_t>(factor(0)), static_cast<int8_t>(factor(0))},
          static_cast<uint8_t>(factor(1))};
}

inline GgmlSlab read_q4_k(const uint8_t* block, int index) { return read_k_nibbles(block, block + 16, index); }

inline GgmlSlab read_q5_k(const uint8_t* block, int index) {
  GgmlSlab slab = read_k_nibbles(block, block + 48, index);
  for (int half = 0; half < 2; ++half) slab.codes[half] |= fields(block + 16 + 16 * half, index, 1) << 4;
  return slab;
}

// A block is 128 bytes with the codes' low four bits, 64 bytes with their top two, 16 int8 factors, and the fp16 scale.
inline GgmlSlab read_q6_k(const uint8_t* block, int index) {
  GgmlSlab slab{.scale = load<Fp16>(block + 208)};
  for (int half = 0; half < 2; ++half) {
    slab.codes[half] = fields(block + index / 4 * 64 + index % 2 * 32 + 16 * half, index % 4 / 2 * 4, 4) |
                       fields(block + 128 + index / 4 * 32 + 16 * half, index % 4 * 2, 2) << 4;
    slab.factors[half] = static_cast<int8_t>(block[192 + 2 * index + half]);
  }
  return slab;
}

// A block is 32 bytes with the codes' top bits, 64 bytes with their low two bits, 12 bytes with sixteen 6-bit factors,
// and the fp16 scale. Tiles have no 3-bit format, so the codes (zero point 4) become 6-bit codes (zero point 32).
inline GgmlSlab read_q3_k(const uint8_t* block, int index) {
  GgmlSlab slab{.scale = load<Fp16>(block + 108)};
  for (int half = 0; half < 2; ++half) {
    const Codes16 low = fields(block + 32 + index / 4 * 32 + 16 * half, index % 4 * 2, 2);
    slab.codes[half] = (low | fields(block + 16 * half, index, 1) << 2) + (32 - 4);
    const int group = 2 * index + half;
    const int factor = (block[96 + group % 8] >> (group / 8 * 4) & 15) | (block[104 + group % 4] >> (group / 4 * 2) & 3)
                                                                             << 4;
    slab.factors[half] = static_cast<int8_t>(factor - 32);
  }
  return slab;
}

// A block is the fp16 scale, 2 bytes with the eight factors' top two bits, 4 bytes with their low four bits, and 128
// bytes of codes.
inline GgmlSlab read_iq4_xs(const uint8_t* block, int index) {
  const int low = block[4 + index / 2] >> (index % 2 * 4) & 15;
  const auto factor = static_cast<int8_t>((low | (load<uint16_t>(block + 2) >> (2 * index) & 3) << 4) - 32);
  return {.codes = nibbles(block + 8 + 16 * index), .scale = load<Fp16>(block), .factors = {factor, factor}};
}

// A block is the fp16 scale, 64 bytes with the low eight bits of indices into kIq3Quadruples, 8 bytes with their ninth
// bits, 32 bytes of signs, and eight 4-bit factors. The signed magnitudes are converted to 6-bit codes.
inline GgmlSlab read_iq3_s(const uint8_t* block, int index) {
  const auto factor = static_cast<int8_t>(1 + 2 * (block[106 + index / 2] >> (index % 2 * 4) & 15));
  const auto signs = load<uint32_t>(block + 74 + 4 * index);
  std::array<uint8_t, GgmlSlab::kInputs> codes{};
  for (int input = 0; input < GgmlSlab::kInputs; ++input) {
    const int entry = block[2 + 8 * index + input / 4] | (block[66 + index] >> (input / 4) & 1) << 8;
    const int magnitude = 1 + 2 * (kIq3Quadruples[entry] >> (input % 4 * 3) & 7);
    codes[input] = 32 + ((signs >> input & 1) == 0 ? magnitude : -magnitude);
  }
  return {
      .codes = std::bit_cast<std::array<Codes16, 2>>(codes), .scale = load<Fp16>(block), .factors = {factor, factor}};
}

inline constexpr auto kTypes = std::to_array<GgmlType>({
    {"Q4_0", 18, kQ40, read_q4_0},
    {"Q4_1", 20, {.bits = 4, .reach = 15, .has_minimums = true}, read_q4_1},
    {"Q5_0", 22, {.bits = 5, .reach = 16}, read_q5_0},
    {"Q5_1", 24, {.bits = 5, .reach = 31, .has_minimums = true}, read_q5_1},
    {"Q8_0", 34, {.bits = 8, .reach = 128}, read_q8_0},
    {"Q3_K", 110, {.bits = 6, .reach = 4, .two_levels = true}, read_q3_k},
    {"Q4_K", 144, kQ4K, read_q4_k},
    {"Q5_K", 176, kQ5K, read_q5_k},
    {"Q6_K", 210, kQ6K, read_q6_k},
    {"IQ3_S", 110, {.bits = 6, .reach = 15, .two_levels = true}, read_iq3_s},
    {"IQ4_NL", 18, {.bits = 4, .reach = 127, .has_table = true}, read_q4_0},
    {"IQ4_XS", 136, kIq4Xs, read_iq4_xs},
});

}  // namespace ampflash::ggml_readers
