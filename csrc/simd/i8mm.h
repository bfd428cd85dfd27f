// The vector layer on Arm's i8mm: NEON's, with a multiply of two rows at once.
#pragma once

#include "simd/neon.h"

#define HEADRACE_MATRIX_UNIT "kernels/integer_i8mm.h"

namespace headrace::i8mm {

using namespace neon;

// Turns two steps, whose registers hold four inputs of four outputs, into registers of eight inputs of two outputs.
HEADRACE_INLINE void interleave(Ints& first, Ints& second) {
  HEADRACE_UNROLL for (int i = 0; i < 4; ++i) {
    const uint32x4_t low = vzip1q_u32(first.part[i], second.part[i]);
    second.part[i] = vzip2q_u32(first.part[i], second.part[i]);
    first.part[i] = low;
  }
}

// The sums of two rows for a panel. A register holds two outputs of the upper row, and then those of the lower.
class PairSums {
 public:
  // Each start has one value in all its lanes.
  HEADRACE_INLINE PairSums(Ints upper_start, Ints lower_start) {
    const uint32x4_t start = vcombine_u32(vget_low_u32(upper_start.part[0]), vget_low_u32(lower_start.part[0]));
    HEADRACE_UNROLL for (int i = 0; i < 8; ++i) sums_[i / 4][i % 4] = vreinterpretq_s32_u32(start);
  }

  // Two interleaved steps of signed levels, times eight inputs of each row.
  HEADRACE_INLINE void add(const Ints* levels, const int8_t* upper, const int8_t* lower) {
    const int8x16_t inputs = vcombine_s8(vld1_s8(upper), vld1_s8(lower));
    HEADRACE_UNROLL for (int i = 0; i < 8; ++i) {
      sums_[i / 4][i % 4] = vmmlaq_s32(sums_[i / 4][i % 4], inputs, vreinterpretq_s8_u32(levels[i / 4].part[i % 4]));
    }
  }

  HEADRACE_INLINE Ints upper() const { return row<0>(); }
  HEADRACE_INLINE Ints lower() const { return row<1>(); }

 private:
  template <int Row>
  HEADRACE_INLINE Ints row() const {
    Ints sums;
    HEADRACE_UNROLL for (int i = 0; i < 4; ++i) {
      const uint64x2_t low = vreinterpretq_u64_s32(sums_[0][i]), high = vreinterpretq_u64_s32(sums_[1][i]);
      sums.part[i] = vreinterpretq_u32_u64(Row ? vzip2q_u64(low, high) : vzip1q_u64(low, high));
    }
    return sums;
  }

  int32x4_t sums_[2][4];
};

}  // namespace headrace::i8mm
