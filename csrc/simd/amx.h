// The vector layer on AMX: that of AVX-512 with VNNI, and tiles of bytes.
#pragma once

#include "simd/amx/tiles.h"
#include "simd/avx512.h"

#define HEADRACE_MATRIX_UNIT "kernels/integer_amx.h"

namespace headrace::amx {

using namespace avx512bw;
using avx512::Dot;

HEADRACE_INLINE Ints subtract_from_bytes(Ints bytes, uint8_t amount) {
  return {_mm512_sub_epi8(bytes.all, _mm512_set1_epi8(char(amount)))};
}

}  // namespace headrace::amx
