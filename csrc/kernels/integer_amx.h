// Integer products on AMX. A tile multiply gives one part's exact sums for 16 rows of a panel. They go through memory
// to the vector unit, which scales and adds them as every other instruction set does.
#pragma once

#include "kernels/integer_stretch.h"

namespace headrace::HEADRACE_ISA {

// A tile multiply takes as long for a few rows as for 16. This bound is an estimate.
constexpr int kMatrixUnitRows = 8;

// Tiles are not renamed, so consecutive parts alternate between two sets of them.
template <int Set>
struct TileSet {
  static constexpr int kSums = Set, kInputs = 2 + Set, kLevels = 4 + Set;

  static void describe(TileConfig& config, int num_rows, int num_steps) {
    config.describe(kSums, num_rows, sizeof(Ints));
    config.describe(kInputs, num_rows, 4 * num_steps);
    config.describe(kLevels, num_steps, sizeof(Ints));
  }
  static HEADRACE_INLINE void multiply(const int8_t* inputs, size_t input_stride, const Ints* levels) {
    zero_tile<kSums>();
    load_tile<kInputs>(inputs, input_stride);
    load_tile<kLevels>(levels, sizeof(Ints));
    multiply_tiles<kSums, kInputs, kLevels>();
  }
  static HEADRACE_INLINE void put(Ints* sums) { store_tile<kSums>(sums, sizeof(Ints)); }
};

inline void configure_tile_sets(int num_rows, int num_steps) {
  TileConfig config;
  TileSet<0>::describe(config, num_rows, num_steps);
  TileSet<1>::describe(config, num_rows, num_steps);
  configure_tiles(config);
}

template <class Arithmetic>
__attribute__((noinline)) void multiply_stretch(const Stretch<Arithmetic>& stretch, int num_rows) {
  constexpr int kParts = Arithmetic::kParts, kSteps = Arithmetic::kSteps;
  const int num_parts = stretch.num_groups * kParts, tile_rows = smaller(kTileRows, num_rows);
  const size_t row_groups = stretch.row_groups;
  StretchPrefetcher prefetcher(stretch, ceil_div(num_rows, kTileRows) * num_parts);
  for (int row = 0; row < num_rows; row += kTileRows) {
    // The last tile moves back over rows that are done, so that it reads none past the end.
    const int count = smaller(kTileRows, num_rows - row), num_done = tile_rows - count;
    Floats totals[kTileRows];
    HEADRACE_UNROLL for (int r = 0; r < kTileRows; ++r) totals[r] = r < count ? stretch.total_of(row + r) : splat(0);
    // While part i is multiplied, part i - 1 is stored and part i - 2 is added, so that none waits for the one before.
    Ints sums[2][kTileRows];
    for (int i = 0; i < num_parts + 2; ++i) {
      if (i < num_parts) {
        const int8_t* inputs = stretch.x[(row - num_done) * row_groups + i / kParts].values + i % kParts * 4 * kSteps;
        const Ints* levels = stretch.groups[i / kParts].levels + i % kParts * kSteps;
        const size_t stride = row_groups * sizeof(ActivationGroup);
        i % 2 ? TileSet<1>::multiply(inputs, stride, levels) : TileSet<0>::multiply(inputs, stride, levels);
        prefetcher.fetch_share();
      }
      if (i >= 1 && i <= num_parts) i % 2 ? TileSet<0>::put(sums[0]) : TileSet<1>::put(sums[1]);
      if (i < 2) continue;
      const int group = (i - 2) / kParts, part = (i - 2) % kParts;
      const auto factors = stretch.groups[group].factors[part];
      const ActivationGroup* input = stretch.x + row * row_groups + group;
      HEADRACE_UNROLL for (int r = 0; r < kTileRows; ++r) {
        if (r >= count) break;
        totals[r] = Arithmetic::add_part(totals[r], sums[i % 2][num_done + r], input[r * row_groups], part, factors);
      }
    }
    HEADRACE_UNROLL for (int r = 0; r < kTileRows; ++r) {
      if (r < count) store(stretch.out + (row + r) * stretch.out_stride, totals[r]);
    }
  }
}

template <class Product>
inline void run_product(const Product& product, int num_rows, int num_panels) {
  using Arithmetic = typename Product::Arithmetic;
  // A tile's sums begin as zero, so the middle comes off the levels, which are signed bytes from then on.
  const auto centre = [](Ints(&levels)[kGroupSize / 4]) {
    if constexpr (!Arithmetic::kFloatMiddle) {
      for (Ints& four : levels) four = subtract_from_bytes(four, 1 << (Arithmetic::kBits - 1));
    }
  };
  configure_tile_sets(smaller(kTileRows, num_rows), Arithmetic::kSteps);
  for_each_stretch(product, num_panels, centre, [=](const auto& stretch) { multiply_stretch(stretch, num_rows); });
  release_tiles();
}

// Multiplies tiles of the products' size and nothing else, and returns the count of multiply-adds.
inline double spin_matrix_unit(int num_rounds, float*) {
  configure_tile_sets(kTileRows, kGroupSize / 4);
  for (int round = 0; round < num_rounds; ++round) {
    multiply_tiles<TileSet<0>::kSums, TileSet<0>::kInputs, TileSet<0>::kLevels>();
    multiply_tiles<TileSet<1>::kSums, TileSet<1>::kInputs, TileSet<1>::kLevels>();
  }
  release_tiles();
  return 2.0 * num_rounds * kTileRows * kLanes * kGroupSize;
}

}  // namespace headrace::HEADRACE_ISA
