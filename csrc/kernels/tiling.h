// Covers a product with register tiles. Tiles cut rows and outputs only, so they cannot change a result.
#pragma once

#include "kernels/vector_math.h"

namespace headrace::HEADRACE_ISA {

// Streams of memory that one thread reads at once when there are too few rows to hide the wait for one.
constexpr int kMaxStreams = 4;

// A tile's sums, which stay in registers.
template <int Rows, int Streams>
struct Accumulators {
  Floats sums[Streams][Rows];

  HEADRACE_INLINE Accumulators() {
    HEADRACE_UNROLL for (int s = 0; s < Streams; ++s) {
      HEADRACE_UNROLL for (int r = 0; r < Rows; ++r) sums[s][r] = splat(0);
    }
  }
  HEADRACE_INLINE void add(int stream, Floats weights, const float* factors, size_t stride) {
    HEADRACE_UNROLL for (int r = 0; r < Rows; ++r) sums[stream][r] =
        fma(splat(factors[r * stride]), weights, sums[stream][r]);
  }
  HEADRACE_INLINE void put(float* to, size_t stride, int spacing) const {
    HEADRACE_UNROLL for (int s = 0; s < Streams; ++s) {
      HEADRACE_UNROLL for (int r = 0; r < Rows; ++r) store(to + r * stride + s * spacing * kLanes, sums[s][r]);
    }
  }
};

// Tiles of different rows pass over the same data, and each prefetches its share of what follows as it goes. Done in
// bursts, that would stall the multiplies.
struct Lookahead {
  size_t first, step;

  // What follows has `step_bytes` for each of a tile's steps.
  Lookahead(int row, int num_rows, int all_rows, int num_steps, int step_bytes)
      : first(size_t(num_steps) * step_bytes * row / all_rows), step(ceil_div(step_bytes * num_rows, all_rows)) {}

  HEADRACE_INLINE void fetch(const uint8_t* data, int index) const {
    __builtin_prefetch(data + first + index * step, 0, 2);
  }
};

// Runs `tile.run<num_rows, Streams>`, for num_rows in [1, Rows].
template <int Rows, int Streams, class Tile>
HEADRACE_INLINE void run_rows(const Tile& tile, int row, int num_rows, int panel, int spacing) {
  if constexpr (Rows > 1) {
    if (num_rows < Rows) return run_rows<Rows - 1, Streams>(tile, row, num_rows, panel, spacing);
  }
  tile.template run<Rows, Streams>(row, panel, spacing);
}

// Cuts rows into the fewest tiles, in equal shares: 7 rows as 4 + 3 keep the multipliers busy where 6 + 1 would not.
template <int Rows>
class RowShares {
 public:
  explicit RowShares(int num_rows)
      : num_tiles_(ceil_div(num_rows, Rows)), share_(num_rows / num_tiles_), num_larger_(num_rows % num_tiles_) {}

  template <int Streams, class Tile>
  HEADRACE_INLINE void run(const Tile& tile, int panel, int spacing) const {
    for (int stream = 0; stream < Streams; ++stream) tile.prepare(stream, panel + stream * spacing);
    for (int i = 0, row = 0; i < num_tiles_; ++i) {
      const int count = share_ + (i < num_larger_);
      run_rows<Rows, Streams>(tile, row, count, panel, spacing);
      row += count;
    }
  }

 private:
  int num_tiles_, share_, num_larger_;
};

// Few rows, in [1, Rows]: each tile takes several panels, far apart, so that each is a long sequential stream.
template <int Vectors, int Rows, class Tile>
HEADRACE_INLINE void run_streams(const Tile& tile, int num_rows, int num_panels) {
  if constexpr (Rows > 1) {
    if (num_rows < Rows) return run_streams<Vectors, Rows - 1>(tile, num_rows, num_panels);
  }
  constexpr int kStreams = Vectors / Rows >= kMaxStreams ? kMaxStreams : Vectors / Rows >= 2 ? 2 : 1;
  const int spacing = num_panels / kStreams;
  for (int panel = 0; panel < spacing; ++panel) {
    for (int stream = 0; stream < kStreams; ++stream) tile.prepare(stream, panel + stream * spacing);
    tile.template run<Rows, kStreams>(0, panel, spacing);
  }
  for (int panel = spacing * kStreams; panel < num_panels; ++panel) {
    tile.prepare(0, panel);
    tile.template run<Rows, 1>(0, panel, 0);
  }
}

// `tile.run<Rows, Streams>(row, panel, spacing)` computes rows [row, row + Rows) of panels panel, panel + spacing, ...
// with Rows * Streams <= Vectors, after `tile.prepare(stream, panel)` for each of them.
template <int Vectors, class Tile>
inline void run_tiles(const Tile& tile, int num_rows, int num_panels) {
  if (num_rows <= Vectors / 2) return run_streams<Vectors, Vectors / 2>(tile, num_rows, num_panels);
  const RowShares<Vectors> shares(num_rows);
  for (int panel = 0; panel < num_panels; ++panel) shares.template run<1>(tile, panel, 0);
}

// With 32 registers, a tile of floats is 6 rows by 4 panels, which needs 10 loads for 24 multiplies. On Zen 5 that is
// 1.4 times as fast as 8 rows by one panel, whose every multiply waits for a load.
constexpr int kWideTileRows = 6;

template <class Tile>
inline void run_float_tiles(const Tile& tile, int num_rows, int num_panels) {
  if constexpr (kHasManyRegisters) {
    const RowShares<kWideTileRows> shares(num_rows);
    // A lone tile reads long streams, far apart. Several tiles take neighbours, so that the next four follow them.
    const int num_fours = num_panels / kMaxStreams;
    const bool is_lone = num_rows <= kWideTileRows;
    for (int i = 0; i < num_fours; ++i) {
      shares.run<kMaxStreams>(tile, is_lone ? i : i * kMaxStreams, is_lone ? num_fours : 1);
    }
    if (num_panels % kMaxStreams >= 2) shares.run<2>(tile, num_fours * kMaxStreams, 1);
    if (num_panels % 2) RowShares<kFloatTileVectors>(num_rows).run<1>(tile, num_panels - 1, 0);
  } else {
    run_tiles<kFloatTileVectors>(tile, num_rows, num_panels);
  }
}

}  // namespace headrace::HEADRACE_ISA
