// Float products: each output is one chain of fused multiply-adds, in input order.
#pragma once

#include "kernels/tiling.h"
#include "kernels/widen.h"

namespace headrace::HEADRACE_ISA {

template <class T>
struct FloatTile {
  static constexpr bool kScaled = sizeof(T) == 1;

  const T* panels;
  size_t panel_stride;
  int depth;
  const float* x;
  size_t x_stride;
  float* out;
  size_t out_stride;
  // Only float8 has these.
  const Panels* matrix = nullptr;
  float* scales = nullptr;  // [stream][group][16]

  size_t stream_floats() const { return size_t(ceil_div(depth, kGroupSize)) * kLanes; }

  HEADRACE_INLINE void prepare(int stream, int panel) const {
    if constexpr (kScaled) {
      expand_header(panel_of(*matrix, panel), kGroupSize, scales + stream * stream_floats(), nullptr);
    }
  }

  template <int Rows, int Streams>
  __attribute__((noinline)) void run(int row, int panel, int spacing) const {
    Accumulators<Rows, Streams> sums;
    const T* weights = panels + panel * panel_stride;
    const float* inputs = x + row * x_stride;
    for (int k = 0; k < depth; ++k, weights += kLanes) {
      HEADRACE_UNROLL for (int s = 0; s < Streams; ++s) {
        Floats w = load(weights + s * spacing * panel_stride);
        if constexpr (kScaled) w = w * load(scales + s * stream_floats() + k / kGroupSize * kLanes);
        sums.add(s, w, inputs + k, x_stride);
      }
    }
    sums.put(out + row * out_stride + panel * kLanes, out_stride, spacing);
  }
};

template <class T>
inline void multiply_panels(const FloatTile<T>& tile, int num_rows, int num_panels) {
  run_float_tiles(tile, num_rows, num_panels);
}

inline void multiply_floats(Panels matrix, const float* x, size_t x_stride, int num_rows, float* out, size_t out_stride,
                            float* scratch) {
  const int depth = matrix.num_inputs;
  const Number number = matrix.format.values;
  const auto multiply_stored = [&]<class T>(T) {
    const auto* values = reinterpret_cast<const T*>(matrix.data + values_offset(matrix.format, depth));
    const size_t stride = panel_bytes(matrix.format, depth) / sizeof(T);
    multiply_panels<T>({values, stride, depth, x, x_stride, out, out_stride, &matrix, scratch}, num_rows,
                       matrix.num_panels);
  };
  if (number == Number::float32) return multiply_stored(float{});
  // Wide tiles convert 16-bit weights as they go. On Zen 5, sharing a float32 copy of 128 inputs at a time was no
  // faster for 120 rows, and slower for 32.
  const bool converts = kHasManyRegisters || num_rows <= 3 * kFloatTileVectors;
  if (number == Number::float16 && converts) return multiply_stored(Half{});
  if (number == Number::bfloat16 && converts) return multiply_stored(BrainFloat{});
  if (number == Number::float8 && num_rows <= 2 * kFloatTileVectors) return multiply_stored(Float8{});
  for (int panel = 0; panel < matrix.num_panels; ++panel) {
    widen_panel(panel_of(matrix, panel), 0, depth, scratch);
    multiply_panels<float>({scratch, 0, depth, x, x_stride, out + panel * kLanes, out_stride}, num_rows, 1);
  }
}

}  // namespace headrace::HEADRACE_ISA
