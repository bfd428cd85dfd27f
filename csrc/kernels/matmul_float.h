// Float products: each output is one chain of fused multiply-adds, in input order.
#pragma once

#include "kernels/pack.h"
#include "kernels/tiling.h"

namespace headrace::HEADRACE_ISA {

template <class T>
struct FloatTile {
  const T* panels;
  size_t panel_stride;
  int depth;
  const float* x;
  size_t x_stride;
  float* out;
  size_t out_stride;

  template <int Rows, int Streams>
  __attribute__((noinline)) void run(int row, int panel, int spacing) const {
    Floats sums[Rows][Streams];
    HEADRACE_UNROLL for (int r = 0; r < Rows; ++r) {
      HEADRACE_UNROLL for (int s = 0; s < Streams; ++s) sums[r][s] = splat(0);
    }
    const T* weights = panels + panel * panel_stride;
    const float* inputs = x + row * x_stride;
    for (int k = 0; k < depth; ++k, weights += kLanes) {
      HEADRACE_UNROLL for (int s = 0; s < Streams; ++s) {
        const Floats w = load(weights + s * spacing * panel_stride);
        HEADRACE_UNROLL for (int r = 0; r < Rows; ++r) sums[r][s] = fma(splat(inputs[r * x_stride + k]), w, sums[r][s]);
      }
    }
    float* to = out + row * out_stride + panel * kLanes;
    const size_t to_stride = out_stride;
    HEADRACE_UNROLL for (int r = 0; r < Rows; ++r) {
      HEADRACE_UNROLL for (int s = 0; s < Streams; ++s) store(to + r * to_stride + s * spacing * kLanes, sums[r][s]);
    }
  }
};

template <class T>
inline void multiply_panels(const FloatTile<T>& tile, int num_rows, int num_panels) {
  run_tiles<kFloatTileVectors>(tile, num_rows, num_panels);
}

inline void multiply_floats(Panels matrix, const float* x, size_t x_stride, int num_rows, float* out, size_t out_stride,
                            float* scratch) {
  const int depth = matrix.num_inputs;
  const auto multiply = [&]<class T>(const T* panels, int num_panels, float* to) {
    multiply_panels<T>({panels, size_t(depth) * kLanes, depth, x, x_stride, to, out_stride}, num_rows, num_panels);
  };
  const bool few_rows = num_rows <= 3 * kFloatTileVectors;
  if (matrix.format == Format::float32) {
    multiply(reinterpret_cast<const float*>(matrix.data), matrix.num_panels, out);
  } else if (matrix.format == Format::float16 && few_rows) {
    multiply(reinterpret_cast<const Half*>(matrix.data), matrix.num_panels, out);
  } else if (matrix.format == Format::bfloat16 && few_rows) {
    multiply(reinterpret_cast<const BrainFloat*>(matrix.data), matrix.num_panels, out);
  } else {
    for (int panel = 0; panel < matrix.num_panels; ++panel) {
      widen_panel(matrix.data + panel * panel_bytes(matrix.format, depth), matrix.format, 0, depth, scratch);
      multiply(static_cast<const float*>(scratch), 1, out + panel * kLanes);
    }
  }
}

}  // namespace headrace::HEADRACE_ISA
