// The AVX-512 conversions that SIMDe 0.7 lacks, each as two of AVX2's.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

template <class Half>
inline auto join(Half low, Half high) {
  return simde_mm512_inserti64x4(simde_mm512_castsi256_si512(__m256i(low)), __m256i(high), 1);
}

#undef _mm512_cvtph_ps
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepu8_epi32
#define IN_HALVES(convert, a) join(convert(_mm256_castsi256_si128(a)), convert(_mm256_extracti128_si256(a, 1)))
#define _mm512_cvtph_ps(a) simde_mm512_castsi512_ps(IN_HALVES(_mm256_cvtph_ps, a))
#define _mm512_cvtepu16_epi32(a) IN_HALVES(_mm256_cvtepu16_epi32, a)
#define _mm512_cvtepi8_epi32(a) join(_mm256_cvtepi8_epi32(a), _mm256_cvtepi8_epi32(_mm_srli_si128(a, 8)))
#define _mm512_cvtepu8_epi32(a) join(_mm256_cvtepu8_epi32(a), _mm256_cvtepu8_epi32(_mm_srli_si128(a, 8)))

// SIMDe 0.7 has this function, but gives its alias the wrong arguments.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16(a, b) simde_mm512_madd_epi16(a, b)
