// Integer products. A group's sum is exact; each output adds its groups in order, as
//   total = fma(sum * weight_scale, activation_scale, total).
#pragma once

#include "kernels/tiling.h"

namespace headrace::HEADRACE_ISA {

// A codec's `weights` unpacks inputs [4 * step, 4 * step + 4) of a group.
struct Int4 : NibbleDot {
  static constexpr int kGroupBytes = group_bytes(Format::int4);
  static constexpr int kTileVectors = kNibbleTileVectors;
  static HEADRACE_INLINE Ints weights(const uint8_t* group, int step) {
    const Ints packed = load_ints(group + kScaleBytes + step / 2 * sizeof(Ints));
    return (step % 2 ? packed >> 4 : packed) & splat_int(0x0f0f0f0f);
  }
};

struct Int8 : ByteDot {
  static constexpr int kGroupBytes = group_bytes(Format::int8);
  static constexpr int kTileVectors = kByteTileVectors;
  static HEADRACE_INLINE Ints weights(const uint8_t* group, int step) {
    return load_ints(group + kScaleBytes + step * sizeof(Ints));
  }
};

HEADRACE_INLINE Ints four_inputs(const ActivationGroup& group, int step) {
  uint32_t bytes;
  std::memcpy(&bytes, group.values + 4 * step, sizeof bytes);
  return splat_int(bytes);
}

template <class Codec>
struct IntegerTile {
  const uint8_t* panels;
  size_t num_groups;
  const ActivationGroup* x;
  float* out;
  size_t out_stride;

  template <int Rows>
  HEADRACE_INLINE void add_group(const uint8_t* group, const ActivationGroup* inputs, Floats (&totals)[Rows]) const {
    Ints sums[Rows];
    HEADRACE_UNROLL for (int r = 0; r < Rows; ++r) sums[r] = Codec::begin(inputs[r * num_groups].start);
    HEADRACE_UNROLL for (int step = 0; step < kGroupSize / 4; ++step) {
      const Ints weights = Codec::weights(group, step);
      HEADRACE_UNROLL for (int r = 0; r < Rows; ++r) {
        sums[r] = Codec::add(sums[r], weights, four_inputs(inputs[r * num_groups], step));
      }
    }
    // The sums carry kMagic, and kMagic * scale is exact, so one FMA both converts and scales them.
    const Floats scale = load(reinterpret_cast<const Half*>(group)), offset = scale * splat(-kMagic);
    HEADRACE_UNROLL for (int r = 0; r < Rows; ++r) {
      const ActivationGroup& input = inputs[r * num_groups];
      totals[r] = fma(fma(as_floats(Codec::end(sums[r], input.start)), scale, offset), splat(input.scale), totals[r]);
    }
  }

  template <int Rows, int Streams>
  __attribute__((noinline)) void run(int row, int panel, int spacing) const {
    Floats totals[Streams][Rows];
    HEADRACE_UNROLL for (int s = 0; s < Streams; ++s) {
      HEADRACE_UNROLL for (int r = 0; r < Rows; ++r) totals[s][r] = splat(0);
    }
    const size_t stride = num_groups * Codec::kGroupBytes;
    const uint8_t* group = panels + panel * stride;
    const ActivationGroup* inputs = x + row * num_groups;
    for (size_t i = 0; i < num_groups; ++i, group += Codec::kGroupBytes) {
      HEADRACE_UNROLL for (int s = 0; s < Streams; ++s) add_group(group + s * spacing * stride, inputs + i, totals[s]);
    }
    float* to = out + row * out_stride + panel * kLanes;
    const size_t to_stride = out_stride;
    HEADRACE_UNROLL for (int s = 0; s < Streams; ++s) {
      HEADRACE_UNROLL for (int r = 0; r < Rows; ++r) store(to + r * to_stride + s * spacing * kLanes, totals[s][r]);
    }
  }
};

inline void multiply_groups(Panels matrix, const ActivationGroup* x, int num_rows, float* out, size_t out_stride) {
  const auto multiply = [&]<class Codec>(Codec) {
    const IntegerTile<Codec> tile{matrix.data, size_t(ceil_div(matrix.num_inputs, kGroupSize)), x, out, out_stride};
    run_tiles<Codec::kTileVectors>(tile, num_rows, matrix.num_panels);
  };
  matrix.format == Format::int4 ? multiply(Int4{}) : multiply(Int8{});
}

}  // namespace headrace::HEADRACE_ISA
