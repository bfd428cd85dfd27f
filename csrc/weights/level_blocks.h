// Reads GGUF's blocks of levels, or of nibbles that index a table, into records.
// A reader that is `Coded` writes the codes of a format that has a Coding, and otherwise plain levels.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

#include "kernels/formats.h"

namespace headrace::blocks {

// Where one block's parts go in a record.
struct BlockTarget {
  uint8_t *scales, *block_scale, *minima, *block_minimum, *levels;
};

using Bytes = uint8_t __attribute__((vector_size(16)));

// The field of `width` bits from `bit` on, of 16 bytes.
inline Bytes field(const uint8_t* from, int bit, int width) {
  Bytes bytes;
  std::memcpy(&bytes, from, sizeof bytes);
  const uint8_t mask = (1 << width) - 1;
  return bytes >> bit & mask;
}
// Bit i of two bytes in byte i.
inline Bytes spread_bits(const uint8_t* from) {
  constexpr Bytes kBits = {1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128};
  const uint64_t copies[2] = {from[0] * 0x0101010101010101ull, from[1] * 0x0101010101010101ull};
  return Bytes((__builtin_bit_cast(Bytes, copies) & kBits) != 0) & 1;
}
inline void put(uint8_t* levels, int run, Bytes bytes) {
  std::memcpy(levels + run * sizeof bytes, &bytes, sizeof bytes);
}
inline void copy_half(uint8_t* to, const uint8_t* from) { std::memcpy(to, from, sizeof(Half)); }

// Q4_0, Q4_1, Q5_0 and Q5_1: the scale, perhaps a minimum, perhaps the fifth bits, and nibbles.
template <int Bits, bool HasMinimum>
void unpack_nibbles(const uint8_t* block, BlockTarget to) {
  copy_half(to.scales, block);
  if (HasMinimum) copy_half(to.minima, block + 2);
  const uint8_t *fifth_bits = block + (HasMinimum ? 4 : 2), *nibbles = fifth_bits + (Bits == 5 ? 4 : 0);
  for (int run = 0; run < 2; ++run) {
    put(to.levels, run, field(nibbles, 4 * run, 4) | (Bits == 5 ? spread_bits(fifth_bits + 2 * run) << 4 : Bytes{}));
  }
}

inline void unpack_q8_0(const uint8_t* block, BlockTarget to) {
  copy_half(to.scales, block);
  for (int run = 0; run < 2; ++run) put(to.levels, run, field(block + 2 + 16 * run, 0, 8) ^ 0x80);
}

// Q4_K and Q5_K: two float16, eight 6-bit scales and minima, perhaps the fifth bits, and nibbles.
template <int Bits>
void unpack_k(const uint8_t* block, BlockTarget to) {
  copy_half(to.block_scale, block);
  copy_half(to.block_minimum, block + 2);
  const uint8_t *packed = block + 4, *fifth_bits = block + 16, *nibbles = fifth_bits + (Bits == 5 ? 32 : 0);
  for (int i = 0; i < 4; ++i) {
    to.scales[i] = packed[i] & 63;
    to.scales[4 + i] = (packed[8 + i] & 15) | (packed[i] >> 6 << 4);
    to.minima[i] = -(packed[4 + i] & 63);
    to.minima[4 + i] = -(packed[8 + i] >> 4 | packed[4 + i] >> 6 << 4);
  }
  HEADRACE_UNROLL for (int run = 0; run < 16; ++run) {
    const int group = run / 2, half = run % 2 * 16;
    const Bytes high = Bits == 5 ? field(fifth_bits + half, group, 1) << 4 : Bytes{};
    put(to.levels, run, field(nibbles + group / 2 * 32 + half, group % 2 * 4, 4) | high);
  }
}

// Run `run` of 256 values that lie four to a byte.
inline Bytes two_bits(const uint8_t* from, int run) {
  return field(from + run / 8 * 32 + run % 2 * 16, run / 2 % 4 * 2, 2);
}

inline void unpack_q6_k(const uint8_t* block, BlockTarget to) {
  std::memcpy(to.scales, block + 192, 16);
  copy_half(to.block_scale, block + 208);
  HEADRACE_UNROLL for (int run = 0; run < 16; ++run) {
    put(to.levels, run,
        field(block + run / 8 * 64 + run % 4 * 16, run / 4 % 2 * 4, 4) | two_bits(block + 128, run) << 4);
  }
}

template <bool Coded>
void unpack_q3_k(const uint8_t* block, BlockTarget to) {
  const uint8_t* packed = block + 96;
  copy_half(to.block_scale, block + 108);
  HEADRACE_UNROLL for (int run = 0; run < 16; ++run) {
    to.scales[run] = ((packed[run % 8] >> (run / 8 * 4) & 15) | (packed[8 + run % 4] >> (run / 4 * 2) & 3) << 4) - 32;
    const Bytes codes = two_bits(block + 32, run) | field(block + run % 2 * 16, run / 2, 1) << 2;
    put(to.levels, run, Coded ? codes : codes + 4);
  }
}

template <bool Coded>
void unpack_q2_k(const uint8_t* block, BlockTarget to) {
  put(to.scales, 0, field(block, 0, Coded ? 8 : 4));
  if (!Coded) put(to.minima, 0, -field(block, 4, 4));
  copy_half(to.block_scale, block + 80);
  copy_half(to.block_minimum, block + 82);
  HEADRACE_UNROLL for (int run = 0; run < 16; ++run) put(to.levels, run, two_bits(block + 16, run));
}

constexpr Codebook table_of(const int8_t (&values)[16], int middle) {
  Codebook table{};
  for (size_t i = 0; i < sizeof table.levels; ++i) table.levels[i] = values[i % 16] + middle;
  return table;
}
constexpr int8_t kIq4Values[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
constexpr int8_t kFp4Values[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};  // E2M1, doubled
inline constexpr Codebook kIq4Table = table_of(kIq4Values, 0), kFp4Table = table_of(kFp4Values, 16);

template <bool Coded>
void unpack_iq4_group(const uint8_t* nibbles, uint8_t* levels) {
  for (int run = 0; run < 2; ++run) put(levels, run, field(nibbles, 4 * run, 4));
  for (int i = 0; !Coded && i < kGroupSize; ++i) levels[i] = 128 + kIq4Values[levels[i]];
}

template <bool Coded>
void unpack_iq4_nl(const uint8_t* block, BlockTarget to) {
  copy_half(to.scales, block);
  unpack_iq4_group<Coded>(block + 2, to.levels);
}

template <bool Coded>
void unpack_iq4_xs(const uint8_t* block, BlockTarget to) {
  copy_half(to.block_scale, block);
  for (int i = 0; i < 8; ++i) {
    to.scales[i] = ((block[4 + i / 2] >> (i % 2 * 4) & 15) | (block[2 + i / 4] >> (i % 4 * 2) & 3) << 4) - 32;
    unpack_iq4_group<Coded>(block + 8 + 16 * i, to.levels + kGroupSize * i);
  }
}

template <class T>
T read(const uint8_t* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// Writes the levels of weights that are `unit` times these values of under 64. Returns their scale, which is the
// weights' greatest common divisor, or NaN if a weight is not finite.
inline float reduce(const int8_t* values, int count, float unit, int middle, uint8_t* levels) {
  uint64_t magnitudes = 0;
  for (int i = 0; i < count; ++i) magnitudes |= uint64_t{1} << std::abs(values[i]);
  int divisor = 0;
  for (uint64_t rest = unit == 0 ? 0 : magnitudes; rest && divisor != 1; rest &= rest - 1)
    divisor = std::gcd(divisor, std::countr_zero(rest));
  // Unlike a division, this takes vectors.
  const float inverse = divisor ? std::copysign(1.0f / divisor, unit) : 0;
  for (int i = 0; i < count; ++i) levels[i] = int(values[i] * inverse + (middle + 0.5f));
  return std::isfinite(unit * (std::bit_width(magnitudes) - 1)) ? std::abs(unit) * divisor : NAN;
}

// Writes the span numbered `span`, reduced. The format's scales hold the result exactly.
template <Number Values, Number Scales, int Span>
HEADRACE_INLINE void put_span(const int8_t (&values)[Span], float unit, int span, BlockTarget to) {
  constexpr uint8_t kMiddle = middle_level(Values);
  uint8_t* levels = to.levels + span * Span;
  // Most spans have a 1 or a -1, and so nothing to reduce.
  Bytes ones = {};
  for (int run = 0; run < Span / 16; ++run) {
    const Bytes bytes = read<Bytes>(reinterpret_cast<const uint8_t*>(values) + 16 * run);
    ones |= Bytes((bytes == 1) | (bytes == 0xff));
    put(levels, run, unit < 0 ? kMiddle - bytes : kMiddle + bytes);
  }
  const auto halves = std::bit_cast<std::array<uint64_t, 2>>(ones);
  const bool is_reduced = (halves[0] | halves[1]) && unit != 0 && std::isfinite(64 * unit);
  const float scale = is_reduced ? std::abs(unit) : reduce(values, Span, unit, kMiddle, levels);
  if constexpr (Scales == Number::float32) {
    std::memcpy(to.scales + span * sizeof scale, &scale, sizeof scale);
  } else {
    const uint16_t bits = Scales == Number::float16 ? narrow(scale).bits : std::bit_cast<uint32_t>(scale) >> 16;
    std::memcpy(to.scales + span * sizeof bits, &bits, sizeof bits);
  }
}

// A power of two, and 32 nibbles.
inline void widen_mxfp4(const uint8_t* block, BlockTarget to) {
  int8_t values[kGroupSize];
  for (int i = 0; i < 16; ++i) {
    values[i] = kFp4Values[block[1 + i] & 15];
    values[16 + i] = kFp4Values[block[1 + i] >> 4];
  }
  const uint32_t unit = block[0] < 2 ? 0x200000u << block[0] : (block[0] - 1u) << 23;
  put_span<Number::int5, Number::bfloat16>(values, std::bit_cast<float>(unit), 0, to);
}

// The nibbles stay as they are, unless every value is a multiple of 3 or the scale is extreme. A common factor of 2
// may stay in the levels, since it changes no rounding.
inline void unpack_mxfp4(const uint8_t* block, BlockTarget to) {
  const auto is_multiple = [](uint8_t code) { return kFp4Values[code] % 3 == 0; };
  for (int run = 0; run < 2; ++run) put(to.levels, run, field(block + 1, 4 * run, 4));
  const uint16_t scale = (block[0] - 1) << 7;
  std::memcpy(to.scales, &scale, sizeof scale);
  if (block[0] >= 2 && block[0] < 253 && !std::all_of(to.levels, to.levels + kGroupSize, is_multiple)) return;
  widen_mxfp4(block, to);
  for (int i = 0; i < kGroupSize; ++i) to.levels[i] = std::ranges::find(kFp4Values, to.levels[i] - 16) - kFp4Values;
}

// Four unsigned E4M3 scales, and 16 nibbles for each.
inline void widen_nvfp4(const uint8_t* block, BlockTarget to) {
  for (int span = 0; span < 4; ++span) {
    int8_t values[16];
    for (int i = 0; i < 8; ++i) {
      values[i] = kFp4Values[block[4 + 8 * span + i] & 15];
      values[8 + i] = kFp4Values[block[4 + 8 * span + i] >> 4];
    }
    const float unit = block[span] == 0x7f ? 0 : widen({uint16_t((block[span] & 0x7f) << 7)}) * (kFloat8Factor / 2);
    put_span<Number::int5, Number::bfloat16>(values, unit, span, to);
  }
}

// Digits in base 3: five to each of 32 bytes, five to each of 16, and four to each of 4. Then the scale.
inline void widen_tq1_0(const uint8_t* block, BlockTarget to) {
  int8_t values[kBlockSize], *value = values;
  for (const int num_bytes : {32, 16, 4}) {
    for (int digit = 0, power = 1; digit < (num_bytes == 4 ? 4 : 5); ++digit, power *= 3) {
      for (int i = 0; i < num_bytes; ++i) *value++ = (uint8_t(block[i] * power) * 3 >> 8) - 1;
    }
    block += num_bytes;
  }
  put_span<Number::int4, Number::float16>(values, widen(read<Half>(block)), 0, to);
}

inline void widen_tq2_0(const uint8_t* block, BlockTarget to) {
  int8_t values[kBlockSize];
  for (int run = 0; run < 16; ++run) put(reinterpret_cast<uint8_t*>(values), run, two_bits(block, run) - 1);
  put_span<Number::int4, Number::float16>(values, widen(read<Half>(block + 64)), 0, to);
}

}  // namespace headrace::blocks
