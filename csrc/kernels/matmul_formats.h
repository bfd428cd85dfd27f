// Chooses the integer product that reads a format.
#pragma once

#include "kernels/grids.h"
#include "kernels/matmul_int.h"

namespace headrace::HEADRACE_ISA {

// What a product takes besides its matrix.
struct ProductCall {
  const ActivationGroup* x;
  int num_rows;
  float* out;
  size_t out_stride;
  float* scratch;

  template <class Levels, int Parts, class Scales>
  void run(Panels matrix) const {
    const Format format = matrix.format;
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
  }
};

inline void multiply_levels(Panels matrix, const ProductCall& call) {
  const Format format = matrix.format;
  const auto is = [&](Number values, Number scales, Offsets offsets) {
    return format.values == values && format.scales == scales && format.offsets == offsets;
  };
#define HEADRACE_IF_STORED(bits, parts, Scale, scales, offsets) \
  if (is(Number::int##bits, Number::scales, Offsets::offsets))  \
    return call.run<PlainLevels<bits>, parts, StoredScales<Scale, Offsets::offsets>>(matrix);
  // The formats that most checkpoints have.
  if (format.span >= kGroupSize && (format.span & (format.span - 1)) == 0) {
    HEADRACE_IF_STORED(4, 1, Half, float16, none)
    HEADRACE_IF_STORED(5, 1, Half, float16, none)
    HEADRACE_IF_STORED(8, 1, Half, float16, none)
    HEADRACE_IF_STORED(4, 1, BrainFloat, bfloat16, none)
    HEADRACE_IF_STORED(4, 1, Half, float16, zero_points)
    HEADRACE_IF_STORED(4, 1, BrainFloat, bfloat16, zero_points)
  }
  if (format.span == kGroupSize) {
    HEADRACE_IF_STORED(4, 1, int8_t, int8, minima)
    HEADRACE_IF_STORED(5, 1, int8_t, int8, minima)
  }
  if (format.span == kGroupSize / 2) {
    HEADRACE_IF_STORED(6, 2, int8_t, int8, none)
  }
#undef HEADRACE_IF_STORED
  if (format.values == Number::int6 && format.offsets == Offsets::none)
    return call.run<PlainLevels<6>, 2, ExpandedScales<false>>(matrix);
  with_bits(format.values, [&]<int Bits>() {
    if constexpr (Bits != 6) {  // whose sums over a whole group would not fit 16 bits
      if (format.span >= kGroupSize) return call.run<PlainLevels<Bits>, 1, ExpandedScales<>>(matrix);
    }
    call.run<PlainLevels<Bits>, 2, ExpandedScales<>>(matrix);
  });
}

// A grid costs too much to decode inside a tile, so it is decoded into the scratch memory first.
inline void multiply_grid(Panels matrix, ProductCall call) {
  using Scales = StoredScales<float, Offsets::none>;
  const Format decoded = decoded_format(matrix.format);
  const size_t stride = panel_bytes(decoded, matrix.num_inputs);
  const int at_once = call.num_rows <= 2 ? 1 : kMaxStreams;
  auto* copy = reinterpret_cast<uint8_t*>(call.scratch);
  for (int first = 0; first < matrix.num_panels; first += at_once, call.out += at_once * kLanes) {
    const Panels panels{copy, decoded, smaller(at_once, matrix.num_panels - first), matrix.num_inputs};
    for (int i = 0; i < panels.num_panels; ++i) {
      decode_grid(panel_of(matrix, first + i), 0, matrix.num_inputs, copy + i * stride);
    }
    // As plain levels IQ3_XXS has 6 bits, whose groups are summed in halves.
    if (decoded.span < kGroupSize || matrix.format.coding == Coding::iq3_xxs) {
      call.run<TableLevels<8>, 2, Scales>(panels);
    } else {
      call.run<TableLevels<8>, 1, Scales>(panels);
    }
  }
}

inline void multiply_groups(Panels matrix, const ActivationGroup* x, int num_rows, float* out, size_t out_stride,
                            float* scratch) {
  const ProductCall call{x, num_rows, out, out_stride, scratch};
  using BlockScales = StoredScales<int8_t, Offsets::none>;
  switch (matrix.format.coding) {
    case Coding::none:
      return multiply_levels(matrix, call);
    case Coding::two_bits:
      return call.run<PlainLevels<4, 2>, 2, StoredScales<ScaleAndMinimum, Offsets::minima>>(matrix);
    case Coding::three_bits:
      return call.run<PlainLevels<3>, 2, BlockScales>(matrix);
    case Coding::table:
      if (matrix.format.scales == Number::int8) return call.run<TableLevels<8>, 1, BlockScales>(matrix);
      if (matrix.format.scales == Number::float16)
        return call.run<TableLevels<8>, 1, StoredScales<Half, Offsets::none>>(matrix);
      return call.run<TableLevels<5>, 1, StoredScales<BrainFloat, Offsets::none>>(matrix);
    default:
      return multiply_grid(matrix, call);
  }
}

}  // namespace headrace::HEADRACE_ISA
