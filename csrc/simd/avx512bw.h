// The vector layer on AVX-512BW: a vector is one register. portable.h defines each operation.
#pragma once

// GCC 12 warns of the undefined vectors in its own header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "simd/common.h"

namespace headrace::avx512bw {

// Eight chains fill two multipliers with a latency of four.
constexpr int kFloatTileVectors = 8;
constexpr int kIntegerTileVectors = 8;
constexpr int kIntegerTileRows = 2;
constexpr bool kHasManyRegisters = true;

struct Floats {
  __m512 all;
};
struct Ints {
  __m512i all;
};
using Mask = uint16_t;

HEADRACE_INLINE Floats operator+(Floats a, Floats b) { return {_mm512_add_ps(a.all, b.all)}; }
HEADRACE_INLINE Floats operator-(Floats a, Floats b) { return {_mm512_sub_ps(a.all, b.all)}; }
HEADRACE_INLINE Floats operator*(Floats a, Floats b) { return {_mm512_mul_ps(a.all, b.all)}; }
HEADRACE_INLINE Floats operator/(Floats a, Floats b) { return {_mm512_div_ps(a.all, b.all)}; }
HEADRACE_INLINE Floats max(Floats a, Floats b) { return {_mm512_max_ps(a.all, b.all)}; }
HEADRACE_INLINE Floats min(Floats a, Floats b) { return {_mm512_min_ps(a.all, b.all)}; }
HEADRACE_INLINE Floats fma(Floats a, Floats b, Floats c) { return {_mm512_fmadd_ps(a.all, b.all, c.all)}; }
HEADRACE_INLINE Mask operator<(Floats a, Floats b) { return _mm512_cmp_ps_mask(a.all, b.all, _CMP_LT_OQ); }
HEADRACE_INLINE Mask operator<=(Floats a, Floats b) { return _mm512_cmp_ps_mask(a.all, b.all, _CMP_LE_OQ); }
HEADRACE_INLINE uint32_t bits_of(Mask mask) { return mask; }
HEADRACE_INLINE Floats select(Mask mask, Floats yes, Floats no) {
  return {_mm512_mask_blend_ps(mask, no.all, yes.all)};
}

HEADRACE_INLINE Ints operator+(Ints a, Ints b) { return {_mm512_add_epi32(a.all, b.all)}; }
HEADRACE_INLINE Ints operator-(Ints a, Ints b) { return {_mm512_sub_epi32(a.all, b.all)}; }
HEADRACE_INLINE Ints operator*(Ints a, Ints b) { return {_mm512_mullo_epi32(a.all, b.all)}; }
HEADRACE_INLINE Ints operator&(Ints a, Ints b) { return {_mm512_and_si512(a.all, b.all)}; }
HEADRACE_INLINE Ints operator^(Ints a, Ints b) { return {_mm512_xor_si512(a.all, b.all)}; }
HEADRACE_INLINE Ints operator<<(Ints a, int n) { return {_mm512_slli_epi32(a.all, n)}; }
HEADRACE_INLINE Ints operator>>(Ints a, int n) { return {_mm512_srli_epi32(a.all, n)}; }
HEADRACE_INLINE Ints max(Ints a, Ints b) { return {_mm512_max_epu32(a.all, b.all)}; }

HEADRACE_INLINE Floats as_floats(Ints a) { return {_mm512_castsi512_ps(a.all)}; }
HEADRACE_INLINE Ints as_ints(Floats a) { return {_mm512_castps_si512(a.all)}; }
HEADRACE_INLINE Floats to_floats(Ints a) {
  using Signed = int32_t __attribute__((vector_size(64)));  // SIMDe 0.7 lacks the intrinsic
  return {__builtin_convertvector(Signed(a.all), __m512)};
}
HEADRACE_INLINE Floats splat(float value) { return {_mm512_set1_ps(value)}; }
HEADRACE_INLINE Ints splat_int(uint32_t value) { return {_mm512_set1_epi32(value)}; }
HEADRACE_INLINE float first_lane(Floats a) { return _mm_cvtss_f32(_mm512_castps512_ps128(a.all)); }

template <int Distance>
HEADRACE_INLINE Floats exchange(Floats a) {
  const Ints sources =
      Ints{_mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0)} ^ splat_int(Distance);
  return {_mm512_permutexvar_ps(sources.all, a.all)};
}

HEADRACE_INLINE __m128i load_128(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }
HEADRACE_INLINE __m256i load_256(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }
HEADRACE_INLINE Floats load(const float* from) { return {_mm512_loadu_ps(from)}; }
HEADRACE_INLINE Floats load(const Half* from) { return {_mm512_cvtph_ps(load_256(from))}; }
HEADRACE_INLINE Floats load(const BrainFloat* from) {
  return as_floats(Ints{_mm512_cvtepu16_epi32(load_256(from))} << 16);
}
HEADRACE_INLINE Floats load(const Float8* from) {
  const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_128(from)), 7);
  return {_mm512_cvtph_ps(_mm256_and_si256(shifted, _mm256_set1_epi16(~0x4000)))};
}
HEADRACE_INLINE Floats load(const int8_t* from) { return to_floats({_mm512_cvtepi8_epi32(load_128(from))}); }
HEADRACE_INLINE Ints load_ints(const void* from) { return {_mm512_loadu_si512(from)}; }

HEADRACE_INLINE void store(float* to, Floats a) { _mm512_storeu_ps(to, a.all); }
HEADRACE_INLINE void store(void* to, Ints a) { _mm512_storeu_si512(to, a.all); }
HEADRACE_INLINE void store(Half* to, Floats a) {
  auto* halves = reinterpret_cast<__m128i*>(to);
  _mm_storeu_si128(halves, _mm256_cvtps_ph(_mm512_castps512_ps256(a.all), _MM_FROUND_TO_NEAREST_INT));
  _mm_storeu_si128(halves + 1, _mm256_cvtps_ph(_mm512_castps512_ps256(exchange<8>(a).all), _MM_FROUND_TO_NEAREST_INT));
}
HEADRACE_INLINE void store_bytes(int8_t* to, Ints low, Ints high) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_cvtsepi32_epi8(low.all));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to) + 1, _mm512_cvtsepi32_epi8(high.all));
}

HEADRACE_INLINE Ints widen_bytes(const uint8_t* from) { return {_mm512_cvtepu8_epi32(load_128(from))}; }
HEADRACE_INLINE Ints look_up_bytes(Ints table, Ints indices) { return {_mm512_shuffle_epi8(table.all, indices.all)}; }
// One permutation reads 64 entries, and each further bit of an index chooses between two results.
template <int Size>
HEADRACE_INLINE Ints look_up_words(const uint16_t* table, Ints indices) {
  if constexpr (Size == 64) {
    return {_mm512_permutex2var_epi16(load_ints(table).all, indices.all, load_ints(table + 32).all)};
  } else {
    const Ints low = look_up_words<Size / 2>(table, indices), high = look_up_words<Size / 2>(table + Size / 2, indices);
    return {
        _mm512_mask_blend_epi16(_mm512_test_epi16_mask(indices.all, _mm512_set1_epi16(Size / 2)), low.all, high.all)};
  }
}

// Without this GCC regroups a chain of integer additions into a tree, whose terms spill.
HEADRACE_INLINE __m512i in_order(__m512i sum) {
#ifdef __AVX512F__
  asm("" : "+v"(sum));
#endif
  return sum;
}
HEADRACE_INLINE __m512i widen_pairs(__m512i pairs) { return _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)); }

// The sums stay in 16 bits, as on AVX2.
template <int Bits>
struct Dot {
  static HEADRACE_INLINE Ints begin(uint32_t negated_sums) {
    return {_mm512_slli_epi16(splat_int(negated_sums).all, Bits - 1)};
  }
  static HEADRACE_INLINE Ints operand(Ints levels) { return levels; }
  static HEADRACE_INLINE Ints add(Ints sums, Ints levels, Ints inputs) {
    return {in_order(_mm512_add_epi16(sums.all, _mm512_maddubs_epi16(levels.all, inputs.all)))};
  }
  static HEADRACE_INLINE Ints end(Ints sums) { return {widen_pairs(sums.all)}; }
};

// The multiply wants one unsigned operand, so the weight's sign moves to the input, which is never -128.
template <>
struct Dot<8> {
  static HEADRACE_INLINE Ints begin(uint32_t) { return splat_int(0); }
  static HEADRACE_INLINE Ints operand(Ints levels) { return levels; }
  static HEADRACE_INLINE Ints add(Ints sums, Ints weights, Ints inputs) {
    const __m512i flipped =
        _mm512_mask_sub_epi8(inputs.all, _mm512_movepi8_mask(weights.all), _mm512_setzero_si512(), inputs.all);
    const __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(weights.all), flipped);
    return {in_order(_mm512_add_epi32(sums.all, widen_pairs(pairs)))};
  }
  static HEADRACE_INLINE Ints end(Ints sums) { return sums; }
};

}  // namespace headrace::avx512bw
