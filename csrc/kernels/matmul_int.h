// Integer products. A group is one part, or two if its halves have a scale each. A part's integer sum is exact, and
// each output adds its parts in order, as
//   total = fma(sum * activation_scale, weight_scale, total)
// followed, in a format with offsets, by fma(sum of the activations, value of the middle level, total).
#pragma once

#include "kernels/scaled.h"
#include "kernels/tiling.h"

namespace headrace::HEADRACE_ISA {

HEADRACE_INLINE Ints four_inputs(const ActivationGroup& group, int step) {
  uint32_t bytes;
  std::memcpy(&bytes, group.values + 4 * step, sizeof bytes);
  return splat_int(bytes);
}

// ActivationGroup::offset for one half.
HEADRACE_INLINE float half_offset(const ActivationGroup& group, int half) {
  const uint32_t sums = group.negated_sums[1 + half];
  return float(8 * (int16_t(sums) + int16_t(sums >> 16))) * group.scale;
}

template <int Bits, int Parts>
struct IntegerTile {
  static constexpr int kSteps = kGroupSize / 4 / Parts;
  static constexpr int kGroupBytes = Bits * sizeof(Ints);
  // The commonest format cancels its middle in the multiply that scales the sum, which saves one instruction in 20.
  static constexpr bool kFloatMiddle = Bits == 4 && Parts == 1;

  Panels matrix;
  size_t stride, num_groups;
  const uint8_t* values;
  const ActivationGroup* x;
  float* out;
  size_t out_stride;
  float* expanded;  // [stream][scales, middles][part][16]

  size_t plane_floats() const { return num_groups * Parts * kLanes; }

  __attribute__((noinline)) void prepare(int stream, int panel) const {
    float* scales = expanded + 2 * stream * plane_floats();
    ScaledPanel(matrix.data + panel * stride, matrix.format, matrix.num_inputs)
        .expand(matrix.num_inputs, kGroupSize / Parts, scales, scales + plane_floats());
  }

  template <int Rows>
  HEADRACE_INLINE void add_part(const uint8_t* group, int part, const float* scales, const ActivationGroup* inputs,
                                Floats (&totals)[Rows]) const {
    Ints sums[Rows];
    HEADRACE_UNROLL for (int r = 0; r < Rows; ++r) {
      sums[r] = kFloatMiddle ? splat_int(0) : Dot<Bits>::begin(inputs[r * num_groups].negated_sums[Parts - 1 + part]);
    }
    HEADRACE_UNROLL for (int step = part * kSteps; step < (part + 1) * kSteps; ++step) {
      const Ints levels = unpack_levels<Bits>(group, step);
      HEADRACE_UNROLL for (int r = 0; r < Rows; ++r) {
        sums[r] = Dot<Bits>::add(sums[r], levels, four_inputs(inputs[r * num_groups], step));
      }
    }
    const Floats scale = load(scales);
    HEADRACE_UNROLL for (int r = 0; r < Rows; ++r) {
      const ActivationGroup& input = inputs[r * num_groups];
      const Floats sum = to_floats(Dot<Bits>::end(sums[r])), factor = splat(input.scale);
      totals[r] = fma(kFloatMiddle ? fma(sum, factor, splat(input.offset)) : sum * factor, scale, totals[r]);
    }
  }

  template <int Rows>
  HEADRACE_INLINE void add_middles(int part, Floats middles, const ActivationGroup* inputs,
                                   Floats (&totals)[Rows]) const {
    HEADRACE_UNROLL for (int r = 0; r < Rows; ++r) {
      const ActivationGroup& input = inputs[r * num_groups];
      totals[r] = fma(splat(Parts == 1 ? input.offset : half_offset(input, part)), middles, totals[r]);
    }
  }

  template <int Rows, int Streams>
  __attribute__((noinline)) void run(int row, int panel, int spacing) const {
    Floats totals[Streams][Rows];
    HEADRACE_UNROLL for (int s = 0; s < Streams; ++s) {
      HEADRACE_UNROLL for (int r = 0; r < Rows; ++r) totals[s][r] = splat(0);
    }
    const bool has_offsets = matrix.format.offsets != Offsets::none;
    const uint8_t* group = values + panel * stride;
    const ActivationGroup* inputs = x + row * num_groups;
    for (size_t i = 0; i < num_groups; ++i, group += kGroupBytes) {
      HEADRACE_UNROLL for (int s = 0; s < Streams; ++s) {
        HEADRACE_UNROLL for (int part = 0; part < Parts; ++part) {
          const float* scales = expanded + 2 * s * plane_floats() + (i * Parts + part) * kLanes;
          add_part(group + s * spacing * stride, part, scales, inputs + i, totals[s]);
          if (has_offsets) add_middles(part, load(scales + plane_floats()), inputs + i, totals[s]);
        }
      }
    }
    float* to = out + row * out_stride + panel * kLanes;
    const size_t to_stride = out_stride;
    HEADRACE_UNROLL for (int s = 0; s < Streams; ++s) {
      HEADRACE_UNROLL for (int r = 0; r < Rows; ++r) store(to + r * to_stride + s * spacing * kLanes, totals[s][r]);
    }
  }
};

inline void multiply_groups(Panels matrix, const ActivationGroup* x, int num_rows, float* out, size_t out_stride,
                            float* scratch) {
  const Format format = matrix.format;
  const auto multiply = [&]<int Bits, int Parts>() {
    const IntegerTile<Bits, Parts> tile{matrix,
                                        panel_bytes(format, matrix.num_inputs),
                                        size_t(ceil_div(matrix.num_inputs, kGroupSize)),
                                        matrix.data + values_offset(format, matrix.num_inputs),
                                        x,
                                        out,
                                        out_stride,
                                        scratch};
    run_tiles<kIntegerTileVectors>(tile, num_rows, matrix.num_panels);
  };
  with_bits(format.values, [&]<int Bits>() {
    if constexpr (Bits != 6) {  // whose sums over a whole group would not fit 16 bits
      if (format.span >= kGroupSize) return multiply.template operator()<Bits, 1>();
    }
    multiply.template operator()<Bits, 2>();
  });
}

}  // namespace headrace::HEADRACE_ISA
