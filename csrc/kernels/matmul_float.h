// Float products: each output is one chain of fused multiply-adds, in input order.
#pragma once

#include "kernels/tiling.h"
#include "kernels/widen.h"

namespace headrace::HEADRACE_ISA {

// Where a product's panels lie in memory, so that its tiles can prefetch those that come next. On Zen 5 that makes 4 to
// 16 rows of float16 up to 1.5 times as fast.
struct StoredPanels {
  const uint8_t* data;
  size_t stride;
  int num_rows;  // of the product
};

template <class T, bool Prefetches = false>
struct FloatTile {
  static constexpr bool kScaled = sizeof(T) == 1;
  static constexpr size_t kNearBytes = 2048;

  const T* panels;
  size_t panel_stride;
  int depth;
  const float* x;
  size_t x_stride;
  float* out;
  size_t out_stride;
  StoredPanels stored = {};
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
    const Lookahead ahead(row, Rows, Prefetches ? stored.num_rows : 1, depth, Prefetches ? stored.stride / depth : 0);
    // A lone tile reads each byte once, so it looks only a little way along its own panels.
    const size_t distance = Rows == stored.num_rows ? kNearBytes : Streams * stored.stride;
    const uint8_t* upcoming = stored.data + panel * stored.stride + distance;
    for (int k = 0; k < depth; ++k, weights += kLanes) {
      HEADRACE_UNROLL for (int s = 0; s < Streams; ++s) {
        if constexpr (Prefetches && (Rows > 1 || sizeof(T) < 4)) ahead.fetch(upcoming + s * spacing * stored.stride, k);
        Floats w = load(weights + s * spacing * panel_stride);
        if constexpr (kScaled) w = w * load(scales + s * stream_floats() + k / kGroupSize * kLanes);
        sums.add(s, w, inputs + k, x_stride);
      }
    }
    sums.put(out + row * out_stride + panel * kLanes, out_stride, spacing);
  }
};

template <class T, bool Prefetches = false>
inline void multiply_panels(const FloatTile<T, Prefetches>& tile, int num_rows, int num_panels) {
  run_float_tiles(tile, num_rows, num_panels);
}

inline void multiply_floats(Panels matrix, const float* x, size_t x_stride, int num_rows, float* out, size_t out_stride,
                            float* scratch) {
  const int depth = matrix.num_inputs;
  const Number number = matrix.format.values;
  const size_t stride = panel_bytes(matrix.format, depth);
  const auto multiply_stored = [&]<class T>(T) {
    const auto* values = reinterpret_cast<const T*>(matrix.data + values_offset(matrix.format, depth));
    const StoredPanels stored{matrix.data, stride, num_rows};
    multiply_panels<T, true>(
        {values, stride / sizeof(T), depth, x, x_stride, out, out_stride, stored, &matrix, scratch}, num_rows,
        matrix.num_panels);
  };
  if (number == Number::float32) return multiply_stored(float{});
  // Wide tiles convert 16-bit weights as they go. On Zen 5, sharing a float32 copy of 128 inputs at a time was no
  // faster for 120 rows, and slower for 32.
  const bool converts = kHasManyRegisters || num_rows <= 4 * kFloatTileVectors;
  if (number == Number::float16 && converts) return multiply_stored(Half{});
  if (number == Number::bfloat16 && converts) return multiply_stored(BrainFloat{});
  if (number == Number::float8 && num_rows <= 2 * kFloatTileVectors) return multiply_stored(Float8{});
  for (int panel = 0; panel < matrix.num_panels; ++panel) {
    widen_panel(panel_of(matrix, panel), 0, depth, scratch);
    const StoredPanels stored{matrix.data + panel * stride, stride, num_rows};
    multiply_panels<float, true>({scratch, 0, depth, x, x_stride, out + panel * kLanes, out_stride, stored}, num_rows,
                                 1);
  }
}

}  // namespace headrace::HEADRACE_ISA
