// From panels to float32. A scaled weight gets the bits that its file format's own decoder gives it.
#pragma once

#include "kernels/grids.h"

namespace headrace::HEADRACE_ISA {

template <class T>
HEADRACE_INLINE void widen_vectors(const uint8_t* from, int num_vectors, float* out) {
  for (int i = 0; i < num_vectors; ++i) store(out + i * kLanes, load_vector<T>(from, i));
}

// Each level less the middle one.
inline void centre_group(const uint8_t* group, Format format, Floats (&values)[kGroupSize]) {
  Ints steps[kGroupSize / 4];
  const auto unpack = [&]<int Bits>() {
    HEADRACE_UNROLL for (int step = 0; step < kGroupSize / 4; ++step) steps[step] = unpack_levels<Bits>(group, step);
  };
  if (format.coding == Coding::two_bits) {
    unpack.template operator()<2>();
  } else if (format.coding == Coding::three_bits) {
    unpack.template operator()<3>();
  } else {
    with_bits(format.coding == Coding::table ? Number::int4 : format.values, unpack);
  }
  if (format.coding == Coding::table) {
    for (Ints& codes : steps) codes = look_up_bytes(load_ints(format.codebook->levels), codes);
  }
  const Ints middle = splat_int(format.coding == Coding::three_bits ? 4 : middle_level(format.values));
  const Ints signs = splat_int(format.values == Number::int8 ? 0x80808080 : 0);
  HEADRACE_UNROLL for (int step = 0; step < kGroupSize / 4; ++step) {
    HEADRACE_UNROLL for (int i = 0; i < 4; ++i) {
      values[4 * step + i] = to_floats((((steps[step] ^ signs) >> 8 * i) & splat_int(0xff)) - middle);
    }
  }
}

// Inputs [first, first + count) of one group.
inline void widen_group(Panels panel, int first, int count, float* out) {
  const Format format = panel.format;
  const uint8_t* group = panel.data + values_offset(format, panel.num_inputs, first);
  Floats values[kGroupSize];
  if (format.values == Number::float8) {
    for (int i = 0; i < kGroupSize; ++i) values[i] = load_vector<Float8>(group, i);
  } else {
    centre_group(group, format, values);
  }
  if (format.rotated) rotate_lanewise(values);
  with_header(panel, [&](const auto header) {
    for (int half = 0; half < count; half += kGroupSize / 2) {
      const int span = (first + half) / format.span, end = smaller(count, half + kGroupSize / 2);
      const Floats scale = header.scale(span);
      const auto put = [&](auto value) {
        for (int i = half; i < end; ++i) store(out + i * kLanes, value(values[i]));
      };
      if (format.offsets == Offsets::zero_points) {
        put([&, zero = header.zero_point(span)](Floats v) { return (v - zero) * scale; });
      } else if (format.offsets == Offsets::minima) {
        const Floats middle = splat(float(middle_level(format.values))), minimum = header.minimum(span);
        put([&](Floats v) { return (v + middle) * scale + minimum; });
      } else {
        const float unit = format.rotated ? 1.0f / kGroupSize : format.values == Number::float8 ? kFloat8Factor : 1;
        put([&, factor = scale * splat(unit)](Floats v) { return v * factor; });
      }
    }
  });
}

// Inputs [first, first + count) of the first panel as float32 [count][16]; `first` is a multiple of 32, and in a
// grid both are multiples of 256.
inline void widen_panel(Panels panel, int first, int count, float* out) {
  if (is_grid(panel.format.coding)) {
    alignas(64) uint8_t block[kDecodedBlockBytes];
    for (int i = 0; i < count; i += kBlockSize) {
      widen_panel(decode_grid(panel, first + i, kBlockSize, block), 0, kBlockSize, out + size_t(i) * kLanes);
    }
    return;
  }
  const Number number = panel.format.values;
  const uint8_t* from = panel.data + values_offset(panel.format, panel.num_inputs, first);
  if (number == Number::float32) return widen_vectors<float>(from, count, out);
  if (number == Number::float16) return widen_vectors<Half>(from, count, out);
  if (number == Number::bfloat16) return widen_vectors<BrainFloat>(from, count, out);
  for (int i = 0; i < count; i += kGroupSize) {
    widen_group(panel, first + i, smaller(kGroupSize, count - i), out + size_t(i) * kLanes);
  }
}

inline void read_row(Panels matrix, int row, float* out) {
  const Panels panel = panel_of(matrix, row / kLanes);
  for (int first = 0; first < matrix.num_inputs; first += kBlockSize) {
    const int count = smaller(kBlockSize, matrix.num_inputs - first);
    float columns[kBlockSize * kLanes];
    widen_panel(panel, first, count, columns);
    for (int i = 0; i < count; ++i) out[first + i] = columns[i * kLanes + row % kLanes];
  }
}

}  // namespace headrace::HEADRACE_ISA
