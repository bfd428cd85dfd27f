// Reads a panel of scaled numbers.
#pragma once

#include "kernels/vector_math.h"

namespace headrace::HEADRACE_ISA {

template <int Bits>
HEADRACE_INLINE Ints unpack_levels(const uint8_t* group, int step) {
  Ints levels = splat_int(0);
  HEADRACE_UNROLL for (int index = 0; index < kMaxFields; ++index) {
    const BitField field = level_field(Bits, step, index);
    if (!field.width) continue;
    const Ints bytes = load_ints(group + field.vector * sizeof(Ints));
    levels = levels ^ ((bytes >> (field.bit - field.level_bit)) & splat_int(field.level_mask()));
  }
  return levels;
}

// Calls visit.operator()<Bits>().
template <class Visit>
HEADRACE_INLINE void with_bits(Number number, Visit visit) {
  if (number == Number::int4) return visit.template operator()<4>();
  if (number == Number::int5) return visit.template operator()<5>();
  if (number == Number::int6) return visit.template operator()<6>();
  visit.template operator()<8>();
}

template <class T>
HEADRACE_INLINE Floats load_vector(const uint8_t* plane, size_t index) {
  return load(reinterpret_cast<const T*>(plane) + index * kLanes);
}

// A scale in the low nibble, and a negated minimum in the high one.
struct ScaleAndMinimum {
  uint8_t nibbles;
};

// A panel's scales and offsets. `Scale` is the type of the format's scales.
template <class Scale>
class Header {
 public:
  HEADRACE_INLINE explicit Header(Panels panel)
      : data_(panel.data),
        shift_(kInBlocks ? __builtin_ctz(kBlockSize / panel.format.span) : 0),
        stride_(kInBlocks ? values_offset(panel.format, 0, kBlockSize) - values_offset(panel.format, 0)
                          : scale_stride(panel.format)),
        planes_(planes_of(panel.format, kInBlocks ? kBlockSize : panel.num_inputs)) {}

  // Of the span with this index.
  HEADRACE_INLINE Floats scale(size_t span) const {
    if constexpr (kIsPaired) {
      return block_factor(planes_.block_scales, span) * to_floats(pair(span) & splat_int(15));
    } else {
      return factor(0, planes_.block_scales, span);
    }
  }
  HEADRACE_INLINE Floats minimum(size_t span) const {
    if constexpr (kIsPaired) {
      return block_factor(planes_.block_minima, span) * to_floats(splat_int(0) - (pair(span) >> 4));
    } else {
      return factor(planes_.offsets, planes_.block_minima, span);
    }
  }
  HEADRACE_INLINE Floats zero_point(size_t span) const {
    return load_vector<int8_t>(block_of(span) + planes_.offsets * kLanes, within_block(span));
  }

  // The value of the middle level times -1/8, the factor in ActivationGroup::offset being -8.
  template <Offsets Kind>
  HEADRACE_INLINE Floats middle(size_t span, Floats scale, int level) const {
    if constexpr (Kind == Offsets::zero_points) return zero_point(span) * scale * splat(0.125f);
    return fma(scale, splat(float(level)), minimum(span)) * splat(-0.125f);
  }

  // Of the panel that lies so far on.
  HEADRACE_INLINE Header after(size_t num_bytes) const {
    Header later = *this;
    later.data_ += num_bytes;
    return later;
  }

 private:
  static constexpr bool kInBlocks = sizeof(Scale) == 1;
  static constexpr bool kIsPaired = requires(Scale scale) { scale.nibbles; };

  HEADRACE_INLINE const uint8_t* block_of(size_t span) const {
    return kInBlocks ? data_ + (span >> shift_) * stride_ : data_;
  }
  HEADRACE_INLINE size_t within_block(size_t span) const { return kInBlocks ? span & ((1u << shift_) - 1) : span; }
  HEADRACE_INLINE Floats factor(size_t plane, size_t block_plane, size_t span) const {
    const size_t stride = sizeof(Scale) == 2 ? stride_ : sizeof(Scale) * kLanes;
    const Floats entry = load_vector<Scale>(block_of(span) + plane * kLanes + within_block(span) * stride, 0);
    if constexpr (!kInBlocks) return entry;
    return block_factor(block_plane, span) * entry;
  }
  HEADRACE_INLINE Floats block_factor(size_t plane, size_t span) const {
    return load_vector<Half>(block_of(span) + plane * kLanes, 0);
  }
  HEADRACE_INLINE Ints pair(size_t span) const { return widen_bytes(block_of(span) + within_block(span) * kLanes); }

  const uint8_t* data_;
  int shift_;      // from a span to its block
  size_t stride_;  // of blocks, or else of scales
  Planes planes_;
};

// Calls visit(header). A vector that comes out of a branch goes through the stack, which halved decode's speed.
template <class Visit>
HEADRACE_INLINE void with_header(Panels panel, Visit visit) {
  if (panel.format.scales == Number::float16) return visit(Header<Half>(panel));
  if (panel.format.scales == Number::bfloat16) return visit(Header<BrainFloat>(panel));
  if (panel.format.scales == Number::float32) return visit(Header<float>(panel));
  if (panel.format.coding == Coding::two_bits) return visit(Header<ScaleAndMinimum>(panel));
  visit(Header<int8_t>(panel));
}

// For each `unit` inputs, their scale and, if `middles` is not null, Header::middle.
// float8's scale includes the factor that its load leaves out.
inline void expand_header(Panels panel, unsigned unit, float* scales, float* middles) {
  const Format format = panel.format;
  const size_t num_units = round_up(panel.num_inputs, kGroupSize) / unit, repeats = format.span / unit;
  const auto fill = [&](float* to, auto of_span) {
    if (repeats == 1 && num_units * unit - panel.num_inputs < unit) {
      for (size_t i = 0; i < num_units; ++i) store(to + i * kLanes, of_span(i));
      return;
    }
    for (size_t i = 0, span = 0; i < num_units; span += i * unit < size_t(panel.num_inputs)) {
      const Floats value = of_span(span);
      for (const size_t end = i + repeats; i < end && i < num_units; ++i) store(to + i * kLanes, value);
    }
  };
  with_header(panel, [&](const auto header) {
    if (format.values == Number::float8)
      return fill(scales, [=](size_t i) { return header.scale(i) * splat(kFloat8Factor); });
    fill(scales, [=](size_t i) { return header.scale(i); });
    if (!middles) return;
    if (format.offsets == Offsets::none) {
      fill(middles, [](size_t) { return splat(0); });
    } else if (format.offsets == Offsets::zero_points) {
      fill(middles, [=](size_t i) { return header.template middle<Offsets::zero_points>(i, header.scale(i), 0); });
    } else {
      const int level = middle_level(format.values);
      fill(middles, [=](size_t i) { return header.template middle<Offsets::minima>(i, header.scale(i), level); });
    }
  });
}

HEADRACE_INLINE Panels panel_of(Panels matrix, int index) {
  return {matrix.data + index * panel_bytes(matrix.format, matrix.num_inputs), matrix.format, 1, matrix.num_inputs};
}

}  // namespace headrace::HEADRACE_ISA
