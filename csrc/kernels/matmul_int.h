// Integer products. A group is one part, or two if its halves have a scale each. A part's integer sum is exact, and
// each output adds its parts in order, as
//   total = fma(sum * activation_scale, weight_scale, total)
// followed, in a format with offsets, by fma(sum of the activations, value of the middle level, total).
#pragma once

#include "kernels/scaled.h"
#include "kernels/tiling.h"

namespace headrace::HEADRACE_ISA {

constexpr int kPrefetchBytes = 1024;
constexpr size_t kBlockGroups = kBlockSize / kGroupSize;
constexpr int kFewRows = 8;

HEADRACE_INLINE Ints four_inputs(const ActivationGroup& group, int step) {
  float bytes;  // whose broadcast needs no vector unit on AMD's processors
  std::memcpy(&bytes, group.values + 4 * step, sizeof bytes);
  return as_ints(splat(bytes));
}

// ActivationGroup::offset for one half.
HEADRACE_INLINE float half_offset(const ActivationGroup& group, int half) {
  const uint32_t sums = group.negated_sums[1 + half];
  return float(8 * (int16_t(sums) + int16_t(sums >> 16))) * group.scale;
}

// A tile gets each part's scale and Header::middle from one of these two.

// Straight from the panel, whose spans must be a power of two.
template <class Scale, Offsets Kind>
struct StoredScales {
  static constexpr bool kHasOffsets = Kind != Offsets::none;
  static constexpr bool kMayHaveBlocks = sizeof(Scale) == 1;

  Header<Scale> header;
  size_t stride;
  int shift;  // from a part to its span

  StoredScales(Panels matrix, int unit, float*)
      : header(matrix),
        stride(panel_bytes(matrix.format, matrix.num_inputs)),
        shift(__builtin_ctz(matrix.format.span / unit)) {}

  void prepare(int, int) const {}
  HEADRACE_INLINE Floats scale(int, int panel, size_t part) const {
    return header.after(panel * stride).scale(span_of(part));
  }
  template <int Bits>
  HEADRACE_INLINE Floats middle(int, int panel, size_t part, Floats scale) const {
    return header.after(panel * stride).template middle<Kind>(span_of(part), scale, 1 << (Bits - 1));
  }
  HEADRACE_INLINE size_t span_of(size_t part) const { return sizeof(Scale) == 1 ? part : part >> shift; }
};

// From a float32 copy, [stream][scales, middles][part][16]. This takes any format, and pays when many tiles share it.
template <bool HasOffsets = true>
struct ExpandedScales {
  static constexpr bool kHasOffsets = HasOffsets;
  static constexpr bool kMayHaveBlocks = true;

  Panels matrix;
  int unit;
  float* copy;
  size_t plane;

  ExpandedScales(Panels matrix, int unit, float* scratch)
      : matrix(matrix),
        unit(unit),
        copy(scratch),
        plane(size_t(round_up(matrix.num_inputs, kGroupSize)) / unit * kLanes) {}

  void prepare(int stream, int panel) const {
    expand_header(panel_of(matrix, panel), unit, copy + 2 * stream * plane,
                  HasOffsets ? copy + (2 * stream + 1) * plane : nullptr);
  }
  HEADRACE_INLINE Floats scale(int stream, int, size_t part) const {
    return load(copy + 2 * stream * plane + part * kLanes);
  }
  template <int Bits>
  HEADRACE_INLINE Floats middle(int stream, int, size_t part, Floats) const {
    return load(copy + (2 * stream + 1) * plane + part * kLanes);
  }
};

template <int Bits, int Parts, class Scales>
struct IntegerTile {
  static constexpr int kSteps = kGroupSize / 4 / Parts;
  // The commonest format cancels its middle in the multiply that scales the sum, which saves one instruction in 20.
  static constexpr bool kFloatMiddle = Bits == 4 && Parts == 1;

  Scales scales;
  size_t stride, group_stride, block_header, num_groups;
  const uint8_t* values;
  const ActivationGroup* x;
  float* out;
  size_t out_stride;

  void prepare(int stream, int panel) const { scales.prepare(stream, panel); }

  template <int Rows>
  static HEADRACE_INLINE void sum_part(const uint8_t* group, int part, const ActivationGroup* inputs, size_t row_groups,
                                       Ints (&sums)[Rows]) {
    HEADRACE_UNROLL for (int r = 0; r < Rows; ++r) {
      sums[r] = kFloatMiddle ? splat_int(0) : Dot<Bits>::begin(inputs[r * row_groups].negated_sums[Parts - 1 + part]);
    }
    HEADRACE_UNROLL for (int step = part * kSteps; step < (part + 1) * kSteps; ++step) {
      const Ints levels = unpack_levels<Bits>(group, step);
      HEADRACE_UNROLL for (int r = 0; r < Rows; ++r) {
        sums[r] = Dot<Bits>::add(sums[r], levels, four_inputs(inputs[r * row_groups], step));
      }
    }
  }

  template <int Rows, int Streams>
  __attribute__((noinline)) void run(int row, int panel, int spacing) const {
    Accumulators<Rows, Streams> totals;
    const Scales header = scales;
    const size_t row_groups = num_groups, apart = spacing * stride, step = group_stride;
    const uint8_t* group = values + panel * stride;
    const ActivationGroup* inputs = x + row * row_groups;
    for (size_t i = 0; i < row_groups; ++i, ++inputs, group += step) {
      if (Scales::kMayHaveBlocks && i % kBlockGroups == 0 && i) {
        for (size_t line = 0; line < block_header; line += sizeof(Ints)) {
          HEADRACE_UNROLL for (int s = 0; s < Streams; ++s)
              __builtin_prefetch(group + s * apart + kPrefetchBytes + line);
        }
        group += block_header;
      }
      HEADRACE_UNROLL for (int s = 0; s < Streams; ++s) {
        // The processor's own prefetching keeps up only with one row of 8-bit weights.
        HEADRACE_UNROLL for (int line = 0; line < (Bits < 8 || Rows > 1 ? Bits : 0); ++line) {
          __builtin_prefetch(group + s * apart + kPrefetchBytes + line * sizeof(Ints));
        }
        HEADRACE_UNROLL for (int part = 0; part < Parts; ++part) {
          Ints sums[Rows];
          sum_part(group + s * apart, part, inputs, row_groups, sums);
          const Floats scale = header.scale(s, panel + s * spacing, i * Parts + part);
          Floats middle = scale;
          if constexpr (Scales::kHasOffsets)
            middle = header.template middle<Bits>(s, panel + s * spacing, i * Parts + part, scale);
          HEADRACE_UNROLL for (int r = 0; r < Rows; ++r) {
            const ActivationGroup& input = inputs[r * row_groups];
            const Floats sum = to_floats(Dot<Bits>::end(sums[r])), factor = splat(input.scale);
            Floats total =
                fma(kFloatMiddle ? fma(sum, factor, splat(input.offset)) : sum * factor, scale, totals.sums[s][r]);
            if constexpr (Scales::kHasOffsets)
              total = fma(splat(Parts == 1 ? input.offset : half_offset(input, part)), middle, total);
            totals.sums[s][r] = total;
          }
        }
      }
    }
    totals.put(out + row * out_stride + panel * kLanes, out_stride, spacing);
  }
};

inline void multiply_groups(Panels matrix, const ActivationGroup* x, int num_rows, float* out, size_t out_stride,
                            float* scratch) {
  const Format format = matrix.format;
  const auto multiply = [&]<int Bits, int Parts, class Scales>() {
    const IntegerTile<Bits, Parts, Scales> tile{Scales(matrix, kGroupSize / Parts, scratch),
                                                panel_bytes(format, matrix.num_inputs),
                                                group_stride(format),
                                                block_header_bytes(format),
                                                size_t(ceil_div(matrix.num_inputs, kGroupSize)),
                                                matrix.data + values_offset(format, matrix.num_inputs),
                                                x,
                                                out,
                                                out_stride};
    run_tiles<kIntegerTileVectors>(tile, num_rows, matrix.num_panels);
  };
  const auto is = [&](Number values, Number scales, Offsets offsets) {
    return format.values == values && format.scales == scales && format.offsets == offsets;
  };
#define HEADRACE_IF_STORED(bits, parts, Scale, scales, offsets) \
  if (is(Number::int##bits, Number::scales, Offsets::offsets))  \
    return multiply.template operator()<bits, parts, StoredScales<Scale, Offsets::offsets>>();
  // The formats that most checkpoints have.
  if (format.span >= kGroupSize && (format.span & (format.span - 1)) == 0) {
    HEADRACE_IF_STORED(4, 1, Half, float16, none)
    HEADRACE_IF_STORED(5, 1, Half, float16, none)
    HEADRACE_IF_STORED(8, 1, Half, float16, none)
    HEADRACE_IF_STORED(4, 1, BrainFloat, bfloat16, none)
    if (num_rows <= kFewRows) {
      HEADRACE_IF_STORED(4, 1, Half, float16, zero_points)
      HEADRACE_IF_STORED(4, 1, BrainFloat, bfloat16, zero_points)
    }
  }
  if (num_rows <= kFewRows && format.span == kGroupSize) {
    HEADRACE_IF_STORED(4, 1, int8_t, int8, minima)
    HEADRACE_IF_STORED(5, 1, int8_t, int8, minima)
  }
  if (num_rows <= kFewRows && format.span == kGroupSize / 2) {
    HEADRACE_IF_STORED(6, 2, int8_t, int8, none)
  }
#undef HEADRACE_IF_STORED
  if (format.values == Number::int6 && format.offsets == Offsets::none)
    return multiply.template operator()<6, 2, ExpandedScales<false>>();
  with_bits(format.values, [&]<int Bits>() {
    if constexpr (Bits != 6) {  // whose sums over a whole group would not fit 16 bits
      if (format.span >= kGroupSize) return multiply.template operator()<Bits, 1, ExpandedScales<>>();
    }
    multiply.template operator()<Bits, 2, ExpandedScales<>>();
  });
}

}  // namespace headrace::HEADRACE_ISA
