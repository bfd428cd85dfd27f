// Chooses the integer product that reads a format.
#pragma once

#include "kernels/matmul_int.h"

namespace headrace::HEADRACE_ISA {

inline void multiply_groups(Panels matrix, const ActivationGroup* x, int num_rows, float* out, size_t out_stride,
                            float* scratch) {
  const Format format = matrix.format;
  const auto multiply = [&]<class Levels, int Parts, class Scales>() {
    const IntegerProduct<Levels, Parts, Scales> product{Levels(format),
                                                        Scales(matrix, kGroupSize / Parts, scratch),
                                                        panel_bytes(format, matrix.num_inputs),
                                                        group_stride(format),
                                                        block_header_bytes(format),
                                                        size_t(ceil_div(matrix.num_inputs, kGroupSize)),
                                                        matrix.data + values_offset(format, matrix.num_inputs),
                                                        x,
                                                        out,
                                                        out_stride};
    run_product(product, num_rows, matrix.num_panels);
  };
  const auto is = [&](Number values, Number scales, Offsets offsets) {
    return format.values == values && format.scales == scales && format.offsets == offsets;
  };
  // Scales that take several instructions to read are expanded first, if many tiles would read each. A sweep reads
  // each once.
  const bool is_read_seldom = kHasManyRegisters || num_rows <= 8;
#define HEADRACE_IF_STORED(bits, parts, Scale, scales, offsets) \
  if (is(Number::int##bits, Number::scales, Offsets::offsets))  \
    return multiply.template operator()<PlainLevels<bits>, parts, StoredScales<Scale, Offsets::offsets>>();
  // The formats that most checkpoints have.
  if (format.span >= kGroupSize && (format.span & (format.span - 1)) == 0) {
    HEADRACE_IF_STORED(4, 1, Half, float16, none)
    HEADRACE_IF_STORED(5, 1, Half, float16, none)
    HEADRACE_IF_STORED(8, 1, Half, float16, none)
    HEADRACE_IF_STORED(4, 1, BrainFloat, bfloat16, none)
    if (is_read_seldom) {
      HEADRACE_IF_STORED(4, 1, Half, float16, zero_points)
      HEADRACE_IF_STORED(4, 1, BrainFloat, bfloat16, zero_points)
    }
  }
  if (is_read_seldom && format.span == kGroupSize) {
    HEADRACE_IF_STORED(4, 1, int8_t, int8, minima)
    HEADRACE_IF_STORED(5, 1, int8_t, int8, minima)
  }
  if (is_read_seldom && format.span == kGroupSize / 2) {
    HEADRACE_IF_STORED(6, 2, int8_t, int8, none)
  }
#undef HEADRACE_IF_STORED
  if (format.values == Number::int6 && format.offsets == Offsets::none)
    return multiply.template operator()<PlainLevels<6>, 2, ExpandedScales<false>>();
  with_bits(format.values, [&]<int Bits>() {
    if constexpr (Bits != 6) {  // whose sums over a whole group would not fit 16 bits
      if (format.span >= kGroupSize) return multiply.template operator()<PlainLevels<Bits>, 1, ExpandedScales<>>();
    }
    multiply.template operator()<PlainLevels<Bits>, 2, ExpandedScales<>>();
  });
}

}  // namespace headrace::HEADRACE_ISA
