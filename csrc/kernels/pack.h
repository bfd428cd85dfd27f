// From rows of floats to panels. weights/rotated.py is the quantiser's twin and must choose the same integers.
#pragma once

#include "kernels/vector_math.h"

namespace headrace::HEADRACE_ISA {

// Columns [first, first + count) of up to 16 rows, as [column][16]; what lies outside the rows is zero.
template <class T>
inline void transpose(const T* rows, int num_rows, int num_inputs, int first, int count, T* out) {
  const int num_present = smaller(count, num_inputs - first);
  if (num_rows < kLanes || num_present < count) std::memset(out, 0, sizeof(T) * count * kLanes);
  for (int row = 0; row < num_rows; ++row) {
    const T* from = rows + size_t(row) * num_inputs + first;
    for (int i = 0; i < num_present; ++i) out[i * kLanes + row] = from[i];
  }
}

HEADRACE_INLINE Floats reciprocal_or_zero(Floats x) { return select(splat(1e-30f) < abs(x), splat(1) / x, splat(0)); }
HEADRACE_INLINE Floats round_within(Floats x, float low, float high) {
  return round(min(max(x, splat(low)), splat(high)));
}

// The value of largest magnitude, the first of equals.
inline Floats extreme_of(const Floats (&values)[kGroupSize]) {
  Floats extreme = values[0];
  for (const Floats& value : values) extreme = select(abs(extreme) < abs(value), value, extreme);
  return extreme;
}

// Maps the extreme to each of -6.8 ... -9.8, refits the scale to those integers, and keeps the least squared error.
inline Floats search_int4_scale(const Floats (&values)[kGroupSize]) {
  const Floats unit = reciprocal_or_zero(extreme_of(values));
  Floats best_gain = splat(0), best_scale = splat(0);
  for (int tenths = 68; tenths <= 98; tenths += 2) {
    const Floats inverse = unit * splat(float(tenths) / -10.0f);
    Floats cross = splat(0), squares = splat(0);
    for (const Floats& value : values) {
      const Floats level = round_within(value * inverse, -8, 7);
      cross = cross + value * level;
      squares = squares + level * level;
    }
    const Floats scale = cross / max(squares, splat(1)), gain = scale * cross;
    best_scale = select(best_gain < gain, scale, best_scale);
    best_gain = max(gain, best_gain);
  }
  return best_scale;
}

inline bool quantize_group(Floats (&values)[kGroupSize], Number number, Half* scales, uint8_t* to) {
  rotate_lanewise(values);
  const bool nibbles = number == Number::int4;
  store(scales, nibbles ? search_int4_scale(values) : abs(extreme_of(values)) / splat(127));
  const Floats inverse = reciprocal_or_zero(load(scales));
  const auto four_inputs = [&](int first) {
    Ints lanes = splat_int(0);
    for (int i = 0; i < 4; ++i) {
      const Floats x = values[first + i] * inverse;
      const Floats level = nibbles ? round_within(x, -8, 7) + splat(8) : round_within(x, -127, 127);
      lanes = lanes + ((round_to_ints(level) & splat_int(0xff)) << (8 * i));
    }
    return lanes;
  };
  for (int first = 0; first < kGroupSize; first += nibbles ? 8 : 4, to += sizeof(Ints)) {
    store(to, nibbles ? four_inputs(first) + (four_inputs(first + 4) << 4) : four_inputs(first));
  }
  // The rotation spreads a NaN or an infinity over the whole group.
  return bits_of(abs(values[0]) + abs(load(scales)) < splat(kInfinity)) == 0xffff;
}

template <class T>
inline bool pack_from(const T* rows, int num_rows, int num_inputs, Format format, uint8_t* panel) {
  bool representable = true;
  for (int first = 0; first < num_inputs; first += kGroupSize) {
    if (!format.rotated) {
      T* to = reinterpret_cast<T*>(panel) + size_t(first) * kLanes;
      transpose(rows, num_rows, num_inputs, first, smaller(kGroupSize, num_inputs - first), to);
      continue;
    }
    T columns[kGroupSize * kLanes];
    transpose(rows, num_rows, num_inputs, first, kGroupSize, columns);
    Floats values[kGroupSize];
    for (int i = 0; i < kGroupSize; ++i) values[i] = load(columns + i * kLanes);
    representable &= quantize_group(values, format.values,
                                    reinterpret_cast<Half*>(panel + first / kGroupSize * scale_stride(format)),
                                    panel + values_offset(format, num_inputs, first));
  }
  return representable;
}

// The format is a rotated one, or the source's own.
inline bool pack_panel(const void* rows, Number source, int num_rows, int num_inputs, Format format, uint8_t* panel) {
  switch (source) {
    case Number::float16:
      return pack_from(static_cast<const Half*>(rows), num_rows, num_inputs, format, panel);
    case Number::bfloat16:
      return pack_from(static_cast<const BrainFloat*>(rows), num_rows, num_inputs, format, panel);
    default:
      return pack_from(static_cast<const float*>(rows), num_rows, num_inputs, format, panel);
  }
}

}  // namespace headrace::HEADRACE_ISA
