// Makes the 5-bit copy of a head that executor/head_screen.h uses.
#pragma once

#include "kernels/pack.h"
#include "kernels/widen.h"

namespace headrace::HEADRACE_ISA {

// A rotated panel stays rotated, and is measured so.
inline PanelLengths screen_panel(Panels panel, uint8_t* screen) {
  constexpr int kBits = bit_width(kScreenNumber);
  const Format format = panel.format;
  uint8_t* group = screen + values_offset({kScreenNumber}, panel.num_inputs);
  Floats errors = splat(0), squares = splat(0);
  for (int first = 0; first < panel.num_inputs; first += kGroupSize, group += group_stride({kScreenNumber})) {
    Floats values[kGroupSize];
    if (is_integer(format.values)) {
      const uint8_t* levels = panel.data + values_offset(format, panel.num_inputs, first);
      centre_group(levels, format, values);
      with_header(panel, [&](const auto header) {
        const Floats scale = header.scale(first / format.span);
        for (Floats& value : values) value = value * scale;
      });
    } else {
      float columns[kGroupSize * kLanes];
      const int count = smaller(kGroupSize, panel.num_inputs - first);
      widen_panel(panel, first, count, columns);
      for (int i = 0; i < kGroupSize; ++i) values[i] = i < count ? load(columns + i * kLanes) : splat(0);
    }
    Half* scales = reinterpret_cast<Half*>(screen + first / kGroupSize * scale_stride({kScreenNumber}));
    constexpr float kMiddle = middle_level(kScreenNumber);
    store(scales, extreme_of(values) * splat(-1 / kMiddle));
    const Floats scale = load(scales), inverse = reciprocal_or_zero(scale);
    Ints words[kBits] = {};
    HEADRACE_UNROLL for (int step = 0; step < kGroupSize / 4; ++step) {
      Ints levels = splat_int(0);
      HEADRACE_UNROLL for (int i = 0; i < 4; ++i) {
        const Floats value = values[4 * step + i], level = round_within(value * inverse, -kMiddle, kMiddle - 1);
        const Floats error = fma(level, scale, splat(0) - value);
        errors = fma(error, error, errors);
        squares = fma(value, value, squares);
        levels = levels + (round_to_ints(level + splat(kMiddle)) << 8 * i);
      }
      HEADRACE_UNROLL for (int index = 0; index < kMaxFields; ++index) {
        const BitField field = level_field(kBits, step, index);
        words[field.vector] =
            words[field.vector] ^ ((levels & splat_int(field.level_mask())) << (field.bit - field.level_bit));
      }
    }
    for (int vector = 0; vector < kBits; ++vector) store(group + vector * sizeof(Ints), words[vector]);
  }
  constexpr float kUnderflow = 1e-30f;  // more than the squares that were too small to count
  const auto longest = [](Floats sums) {
    return __builtin_sqrtf(first_lane(reduce(abs(sums), larger_magnitude)) + kUnderflow);
  };
  return {longest(squares), longest(errors)};
}

inline void add_margins(float* logits, const PanelLengths* lengths, int num_panels, float of_error, float of_weight) {
  for (int panel = 0; panel < num_panels; ++panel, logits += kLanes) {
    store(logits, load(logits) + splat(lengths[panel].error * of_error + lengths[panel].weight * of_weight));
  }
}

}  // namespace headrace::HEADRACE_ISA
