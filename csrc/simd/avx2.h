// The vector layer on AVX2 with FMA and F16C: a vector is two registers. portable.h defines each operation.
#pragma once

#include <immintrin.h>

#include "simd/common.h"

namespace headrace::avx2 {

constexpr int kFloatTileVectors = 6;
constexpr int kIntegerTileVectors = 4;
constexpr int kIntegerTileRows = 4;
constexpr bool kHasManyRegisters = false;

struct Floats {
  __m256 low, high;
};
struct Ints {
  __m256i low, high;
};
struct Mask {
  __m256 low, high;
};

#define HEADRACE_BINARY(Result, name, Operand, instruction) \
  HEADRACE_INLINE Result name(Operand a, Operand b) { return {instruction(a.low, b.low), instruction(a.high, b.high)}; }
HEADRACE_BINARY(Floats, operator+, Floats, _mm256_add_ps)
HEADRACE_BINARY(Floats, operator-, Floats, _mm256_sub_ps)
HEADRACE_BINARY(Floats, operator*, Floats, _mm256_mul_ps)
HEADRACE_BINARY(Floats, operator/, Floats, _mm256_div_ps)
HEADRACE_BINARY(Floats, max, Floats, _mm256_max_ps)
HEADRACE_BINARY(Floats, min, Floats, _mm256_min_ps)
HEADRACE_BINARY(Ints, operator+, Ints, _mm256_add_epi32)
HEADRACE_BINARY(Ints, operator-, Ints, _mm256_sub_epi32)
HEADRACE_BINARY(Ints, operator*, Ints, _mm256_mullo_epi32)
HEADRACE_BINARY(Ints, operator&, Ints, _mm256_and_si256)
HEADRACE_BINARY(Ints, operator^, Ints, _mm256_xor_si256)
HEADRACE_BINARY(Ints, max, Ints, _mm256_max_epu32)
#undef HEADRACE_BINARY

HEADRACE_INLINE Floats as_floats(Ints a) { return {_mm256_castsi256_ps(a.low), _mm256_castsi256_ps(a.high)}; }
HEADRACE_INLINE Ints as_ints(Floats a) { return {_mm256_castps_si256(a.low), _mm256_castps_si256(a.high)}; }
HEADRACE_INLINE Floats to_floats(Ints a) { return {_mm256_cvtepi32_ps(a.low), _mm256_cvtepi32_ps(a.high)}; }
HEADRACE_INLINE Ints operator<<(Ints a, int n) { return {_mm256_slli_epi32(a.low, n), _mm256_slli_epi32(a.high, n)}; }
HEADRACE_INLINE Ints operator>>(Ints a, int n) { return {_mm256_srli_epi32(a.low, n), _mm256_srli_epi32(a.high, n)}; }

HEADRACE_INLINE Floats splat(float value) { return {_mm256_set1_ps(value), _mm256_set1_ps(value)}; }
HEADRACE_INLINE Ints splat_int(uint32_t value) { return {_mm256_set1_epi32(value), _mm256_set1_epi32(value)}; }

HEADRACE_INLINE __m128i load_128(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }
HEADRACE_INLINE Floats load(const float* from) { return {_mm256_loadu_ps(from), _mm256_loadu_ps(from + 8)}; }
HEADRACE_INLINE Floats load(const Half* from) {
  return {_mm256_cvtph_ps(load_128(from)), _mm256_cvtph_ps(load_128(from + 8))};
}
HEADRACE_INLINE Floats load(const BrainFloat* from) {
  return as_floats(Ints{_mm256_cvtepu16_epi32(load_128(from)), _mm256_cvtepu16_epi32(load_128(from + 8))} << 16);
}
HEADRACE_INLINE Floats load(const Float8* from) {
  const __m256i halves = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_128(from)), 7) & _mm256_set1_epi16(~0x4000);
  return {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)), _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
}
HEADRACE_INLINE Floats load(const int8_t* from) {
  return to_floats({_mm256_cvtepi8_epi32(_mm_loadu_si64(from)), _mm256_cvtepi8_epi32(_mm_loadu_si64(from + 8))});
}
HEADRACE_INLINE Ints load_ints(const void* from) {
  const auto* registers = static_cast<const __m256i*>(from);
  return {_mm256_loadu_si256(registers), _mm256_loadu_si256(registers + 1)};
}

HEADRACE_INLINE void store(float* to, Floats a) {
  _mm256_storeu_ps(to, a.low);
  _mm256_storeu_ps(to + 8, a.high);
}
HEADRACE_INLINE void store(Half* to, Floats a) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(a.low, _MM_FROUND_TO_NEAREST_INT));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to + 8), _mm256_cvtps_ph(a.high, _MM_FROUND_TO_NEAREST_INT));
}
HEADRACE_INLINE void store(void* to, Ints a) {
  _mm256_storeu_si256(static_cast<__m256i*>(to), a.low);
  _mm256_storeu_si256(static_cast<__m256i*>(to) + 1, a.high);
}
HEADRACE_INLINE void store_bytes(int8_t* to, Ints low, Ints high) {
  const __m256i packed =
      _mm256_packs_epi16(_mm256_packs_epi32(low.low, low.high), _mm256_packs_epi32(high.low, high.high));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

HEADRACE_INLINE Floats fma(Floats a, Floats b, Floats c) {
  return {_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}
HEADRACE_INLINE Mask operator<(Floats a, Floats b) {
  return {_mm256_cmp_ps(a.low, b.low, _CMP_LT_OQ), _mm256_cmp_ps(a.high, b.high, _CMP_LT_OQ)};
}
HEADRACE_INLINE Mask operator<=(Floats a, Floats b) {
  return {_mm256_cmp_ps(a.low, b.low, _CMP_LE_OQ), _mm256_cmp_ps(a.high, b.high, _CMP_LE_OQ)};
}
HEADRACE_INLINE uint32_t bits_of(Mask mask) {
  return _mm256_movemask_ps(mask.low) | _mm256_movemask_ps(mask.high) << 8;
}
HEADRACE_INLINE Floats select(Mask mask, Floats yes, Floats no) {
  return {_mm256_blendv_ps(no.low, yes.low, mask.low), _mm256_blendv_ps(no.high, yes.high, mask.high)};
}
template <int Distance>
HEADRACE_INLINE Floats exchange(Floats a) {
  if constexpr (Distance == 8) {
    return {a.high, a.low};
  } else if constexpr (Distance == 4) {
    return {_mm256_permute2f128_ps(a.low, a.low, 1), _mm256_permute2f128_ps(a.high, a.high, 1)};
  } else {
    constexpr int kOrder = Distance == 2 ? 0b01001110 : 0b10110001;
    return {_mm256_shuffle_ps(a.low, a.low, kOrder), _mm256_shuffle_ps(a.high, a.high, kOrder)};
  }
}
HEADRACE_INLINE float first_lane(Floats a) { return _mm256_cvtss_f32(a.low); }

HEADRACE_INLINE Ints widen_bytes(const uint8_t* from) {
  return {_mm256_cvtepu8_epi32(_mm_loadu_si64(from)), _mm256_cvtepu8_epi32(_mm_loadu_si64(from + 8))};
}
HEADRACE_INLINE Ints look_up_bytes(Ints table, Ints indices) {
  return {_mm256_shuffle_epi8(table.low, indices.low), _mm256_shuffle_epi8(table.low, indices.high)};
}
// On Zen 5 scalar loads are as fast as gathers, which the microcode of many Intel processors slows down.
template <int Size>
HEADRACE_INLINE Ints look_up_words(const uint16_t* table, Ints indices) {
  uint16_t words[2 * kLanes];
  store(words, indices);
  asm("" : "+m"(words));  // so that they are loaded, and not extracted one by one
  const auto four = [&](int i) __attribute__((always_inline)) {
    return table[words[i]] | uint64_t{table[words[i + 1]]} << 16 | uint64_t{table[words[i + 2]]} << 32 |
           uint64_t{table[words[i + 3]]} << 48;
  };
  return {_mm256_setr_epi64x(four(0), four(4), four(8), four(12)),
          _mm256_setr_epi64x(four(16), four(20), four(24), four(28))};
}

// Without this GCC regroups a chain of integer additions into a tree, whose terms spill.
HEADRACE_INLINE __m256i in_order(__m256i sum) {
  asm("" : "+x"(sum));
  return sum;
}
HEADRACE_INLINE __m256i widen_pairs(__m256i pairs) { return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }

// The sums stay in 16 bits. They may wrap on the way, but end as 16 products of at most 16 * 127, or 8 of 32 * 127.
template <int Bits>
struct Dot {
  static HEADRACE_INLINE Ints begin(uint32_t negated_sums) {
    const __m256i start = _mm256_slli_epi16(_mm256_set1_epi32(negated_sums), Bits - 1);
    return {start, start};
  }
  static HEADRACE_INLINE Ints operand(Ints levels) { return levels; }
  static HEADRACE_INLINE Ints add(Ints sums, Ints levels, Ints inputs) {
    return {in_order(_mm256_add_epi16(sums.low, _mm256_maddubs_epi16(levels.low, inputs.low))),
            in_order(_mm256_add_epi16(sums.high, _mm256_maddubs_epi16(levels.high, inputs.high)))};
  }
  static HEADRACE_INLINE Ints end(Ints sums) { return {widen_pairs(sums.low), widen_pairs(sums.high)}; }
};

// The multiply wants one unsigned operand, so the weight's sign moves to the input, which is never -128.
template <>
struct Dot<8> {
  static HEADRACE_INLINE __m256i add_half(__m256i sums, __m256i weights, __m256i inputs) {
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(inputs, weights));
    return in_order(_mm256_add_epi32(sums, widen_pairs(pairs)));
  }
  static HEADRACE_INLINE Ints begin(uint32_t) { return splat_int(0); }
  static HEADRACE_INLINE Ints operand(Ints levels) { return levels; }
  static HEADRACE_INLINE Ints add(Ints sums, Ints weights, Ints inputs) {
    return {add_half(sums.low, weights.low, inputs.low), add_half(sums.high, weights.high, inputs.high)};
  }
  static HEADRACE_INLINE Ints end(Ints sums) { return sums; }
};

}  // namespace headrace::avx2
