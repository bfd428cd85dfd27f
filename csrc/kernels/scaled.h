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

class ScaledPanel {
 public:
  HEADRACE_INLINE ScaledPanel(const uint8_t* panel, Format format, int num_inputs)
      : panel_(panel), format_(format), planes_(planes_of(format, num_inputs)) {}

  // Of the span with this index. float8's includes the factor that its load leaves out.
  HEADRACE_INLINE Floats scale(int span) const {
    const Floats stored = factor(0, planes_.block_scales, span);
    return format_.values == Number::float8 ? stored * splat(kFloat8Factor) : stored;
  }
  HEADRACE_INLINE Floats minimum(int span) const { return factor(planes_.offsets, planes_.block_minima, span); }
  HEADRACE_INLINE Floats zero_point(int span) const {
    return load_vector<int8_t>(panel_ + planes_.offsets * kLanes, span);
  }

  // For each `unit` inputs, their scale and, if the format has offsets, the value of the middle level times -1/8.
  HEADRACE_INLINE void expand(int num_inputs, int unit, float* scales, float* middles) const {
    const int num_units = round_up(num_inputs, kGroupSize) / unit, repeats = format_.span / unit;
    const int last_span = ceil_div(num_inputs, format_.span) - 1;
    for (int i = 0, index = 0; i < num_units; ++index) {
      const int span = smaller(index, last_span), end = smaller(i + repeats, num_units);
      const Floats step = scale(span);
      Floats middle = step;
      if (format_.offsets == Offsets::zero_points) middle = zero_point(span) * step * splat(0.125f);
      if (format_.offsets == Offsets::minima) {
        middle = fma(step, splat(float(middle_level(format_.values))), minimum(span)) * splat(-0.125f);
      }
      for (; i < end; ++i) {
        store(scales + i * kLanes, step);
        if (format_.offsets != Offsets::none) store(middles + i * kLanes, middle);
      }
    }
  }

 private:
  HEADRACE_INLINE Floats factor(size_t plane, size_t block_plane, int span) const {
    const uint8_t* entries = panel_ + plane * kLanes;
    if (format_.scales == Number::float16) return load_vector<Half>(entries, span);
    if (format_.scales == Number::bfloat16) return load_vector<BrainFloat>(entries, span);
    if (format_.scales == Number::float32) return load_vector<float>(entries, span);
    return load_vector<Half>(panel_ + block_plane * kLanes, unsigned(span * format_.span) / kBlockSize) *
           load_vector<int8_t>(entries, span);
  }

  const uint8_t* const panel_;
  const Format format_;
  const Planes planes_;
};

}  // namespace headrace::HEADRACE_ISA
