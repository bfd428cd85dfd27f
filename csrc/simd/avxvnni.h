// The vector layer on AVX-VNNI: AVX2's, with a multiply that also adds.
#pragma once

#include "simd/avx2.h"

namespace headrace::avxvnni {

using namespace avx2;

// From the intrinsic, GCC 12 copies each sum before and after the instruction, and spills the copies.
HEADRACE_INLINE __m256i add_dots(__m256i sums, __m256i levels, __m256i inputs) {
#ifdef __AVXVNNI__
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(levels), "x"(inputs));
  return sums;
#else  // under emulation
  return _mm256_dpbusd_epi32(sums, levels, inputs);
#endif
}

// The multiply wants unsigned levels, so those of 8 bits get their middle back.
template <int Bits>
struct Dot {
  static HEADRACE_INLINE Ints begin(uint32_t negated_sums) {
    const __m256i start = _mm256_madd_epi16(_mm256_set1_epi32(negated_sums), _mm256_set1_epi16(1 << (Bits - 1)));
    return {start, start};
  }
  static HEADRACE_INLINE Ints operand(Ints levels) { return Bits == 8 ? levels ^ splat_int(0x80808080) : levels; }
  static HEADRACE_INLINE Ints add(Ints sums, Ints levels, Ints inputs) {
    return {add_dots(sums.low, levels.low, inputs.low), add_dots(sums.high, levels.high, inputs.high)};
  }
  static HEADRACE_INLINE Ints end(Ints sums) { return sums; }
};

}  // namespace headrace::avxvnni
