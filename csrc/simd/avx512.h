// The vector layer on AVX-512 with VNNI: AVX-512BW's, with a multiply that also adds.
#pragma once

#include "simd/avx512bw.h"

namespace headrace::avx512 {

using namespace avx512bw;

// The multiply wants unsigned levels, so those of 8 bits get their middle back.
template <int Bits>
struct Dot {
  static HEADRACE_INLINE Ints begin(uint32_t negated_sums) {
    return {_mm512_dpwssd_epi32(splat_int(0).all, splat_int(negated_sums).all, splat_int(0x10001 << (Bits - 1)).all)};
  }
  static HEADRACE_INLINE Ints operand(Ints levels) { return Bits == 8 ? levels ^ splat_int(0x80808080) : levels; }
  static HEADRACE_INLINE Ints add(Ints sums, Ints levels, Ints inputs) {
    return {_mm512_dpbusd_epi32(sums.all, levels.all, inputs.all)};
  }
  static HEADRACE_INLINE Ints end(Ints sums) { return sums; }
};

}  // namespace headrace::avx512
