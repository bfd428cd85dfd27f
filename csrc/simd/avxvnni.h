// The vector layer on AVX-VNNI: AVX2's, with a multiply that also adds.
#pragma once

#include "simd/avx2.h"

namespace headrace::avxvnni {

using namespace avx2;

// The multiply wants unsigned levels, so those of 8 bits get their middle back.
template <int Bits>
struct Dot {
  static HEADRACE_INLINE Ints begin(uint32_t negated_sums) {
    const __m256i start = _mm256_madd_epi16(_mm256_set1_epi32(negated_sums), _mm256_set1_epi16(1 << (Bits - 1)));
    return {start, start};
  }
  static HEADRACE_INLINE Ints operand(Ints levels) { return Bits == 8 ? levels ^ splat_int(0x80808080) : levels; }
  static HEADRACE_INLINE Ints add(Ints sums, Ints levels, Ints inputs) {
    return {_mm256_dpbusd_epi32(sums.low, levels.low, inputs.low),
            _mm256_dpbusd_epi32(sums.high, levels.high, inputs.high)};
  }
  static HEADRACE_INLINE Ints end(Ints sums) { return sums; }
};

}  // namespace headrace::avxvnni
