// Integer products. A group is one part, or two if its halves have a scale each. A part's integer sum is exact, and
// each output adds its parts in order, as
//   total = fma(sum * activation_scale, weight_scale, total)
// followed, in a format with offsets, by fma(sum of the activations, value of the middle level, total).
#pragma once

#include "kernels/tile_levels.h"
#include "kernels/tile_scales.h"
#include "kernels/tiling.h"

namespace headrace::HEADRACE_ISA {

constexpr size_t kBlockGroups = kBlockSize / kGroupSize;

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

// The arithmetic that every way of covering a product shares.
template <int Bits, int Parts, bool HasOffsets>
struct IntegerArithmetic {
  static constexpr int kBits = Bits, kParts = Parts;
  static constexpr int kSteps = kGroupSize / 4 / Parts;
  // The commonest format cancels its middle in the multiply that scales the sum, which saves one instruction in 20.
  static constexpr bool kFloatMiddle = Bits == 4 && Parts == 1;

  struct Factors {
    Floats scale, middle;
  };
  // One group of one panel.
  struct UnpackedGroup {
    Ints levels[kGroupSize / 4];
    Factors factors[Parts];
  };

  static HEADRACE_INLINE Ints begin_part(const ActivationGroup& input, int part) {
    return kFloatMiddle ? splat_int(0) : Dot<Bits>::begin(input.negated_sums[Parts - 1 + part]);
  }

  static HEADRACE_INLINE Floats add_part(Floats total, Ints sums, const ActivationGroup& input, int part,
                                         const Factors& factors) {
    const Floats sum = to_floats(Dot<Bits>::end(sums)), factor = splat(input.scale);
    total = fma(kFloatMiddle ? fma(sum, factor, splat(input.offset)) : sum * factor, factors.scale, total);
    if constexpr (!HasOffsets) return total;
    return fma(splat(Parts == 1 ? input.offset : half_offset(input, part)), factors.middle, total);
  }
};

// A product's operands.
template <class Levels, int Parts, class Scales>
struct IntegerProduct {
  using Arithmetic = IntegerArithmetic<Levels::kBits, Parts, Scales::kHasOffsets>;
  using Factors = typename Arithmetic::Factors;

  Levels levels;
  Scales scales;
  size_t stride, group_stride, block_header, num_groups;
  const uint8_t* values;
  const ActivationGroup* x;
  float* out;
  size_t out_stride;

  void prepare(int stream, int panel) const { scales.prepare(stream, panel); }

  static HEADRACE_INLINE Factors factors_of(const Scales& header, int stream, int panel, size_t part) {
    const Floats scale = header.scale(stream, panel, part);
    if constexpr (Scales::kHasOffsets) {
      return {scale, header.template middle<Levels::kBits>(stream, panel, part, scale)};
    }
    return {scale, scale};
  }

  // Of the panel's group number `index`, which lies at `group`.
  HEADRACE_INLINE void unpack(const Scales& header, int stream, int panel, const uint8_t* group, size_t index,
                              typename Arithmetic::UnpackedGroup& to) const {
    HEADRACE_UNROLL for (int step = 0; step < kGroupSize / 4; ++step) to.levels[step] = levels.unpack(group, step);
    HEADRACE_UNROLL for (int part = 0; part < Parts; ++part) {
      to.factors[part] = factors_of(header, stream, panel, index * Parts + part);
    }
  }

  // Steps over the header that lies before group `index`, if it has one, and prefetches as much from further on.
  template <int Streams>
  HEADRACE_INLINE const uint8_t* skip_header(const uint8_t* group, size_t index, size_t apart, int ahead) const {
    if (!Scales::kMayHaveBlocks || index % kBlockGroups || !index) return group;
    for (size_t line = 0; line < block_header; line += sizeof(Ints)) {
      HEADRACE_UNROLL for (int s = 0; s < Streams; ++s) __builtin_prefetch(group + s * apart + ahead + line);
    }
    return group + block_header;
  }
};

}  // namespace headrace::HEADRACE_ISA
