// Integer products on Arm's i8mm, whose multiply gives the exact sums of eight inputs for two rows and two outputs.
#pragma once

#include "kernels/integer_stretch.h"

namespace headrace::HEADRACE_ISA {

// From here on the saved multiplies outnumber the instructions that arrange the levels.
constexpr int kMatrixUnitRows = 6;

template <class Arithmetic>
__attribute__((noinline)) void multiply_stretch(const Stretch<Arithmetic>& stretch, int num_rows) {
  constexpr int kSteps = Arithmetic::kSteps;
  StretchPrefetcher prefetcher(stretch, ceil_div(num_rows, 2) * stretch.num_groups);
  for (int row = 0; row < num_rows; row += 2) {
    const int other = smaller(row + 1, num_rows - 1);  // an odd last row is paired with itself
    const ActivationGroup *upper = stretch.x + row * stretch.row_groups,
                          *lower = stretch.x + other * stretch.row_groups;
    Floats upper_total = stretch.total_of(row), lower_total = stretch.total_of(other);
    for (int i = 0; i < stretch.num_groups; ++i) {
      const auto& weights = stretch.groups[i];
      prefetcher.fetch_share();
      HEADRACE_UNROLL for (int part = 0; part < Arithmetic::kParts; ++part) {
        PairSums sums(Arithmetic::begin_part(upper[i], part), Arithmetic::begin_part(lower[i], part));
        HEADRACE_UNROLL for (int step = part * kSteps; step < (part + 1) * kSteps; step += 2) {
          sums.add(weights.levels + step, upper[i].values + 4 * step, lower[i].values + 4 * step);
        }
        upper_total = Arithmetic::add_part(upper_total, sums.upper(), upper[i], part, weights.factors[part]);
        lower_total = Arithmetic::add_part(lower_total, sums.lower(), lower[i], part, weights.factors[part]);
      }
    }
    store(stretch.out + row * stretch.out_stride, upper_total);
    store(stretch.out + other * stretch.out_stride, lower_total);
  }
}

template <class Product>
inline void run_product(const Product& product, int num_rows, int num_panels) {
  const auto arrange = [](Ints(&levels)[kGroupSize / 4]) {
    HEADRACE_UNROLL for (int step = 0; step < kGroupSize / 4; step += 2) interleave(levels[step], levels[step + 1]);
  };
  for_each_stretch(product, num_panels, arrange, [=](const auto& stretch) { multiply_stretch(stretch, num_rows); });
}

// Multiplies and does nothing else, and returns the count of multiply-adds.
inline double spin_matrix_unit(int num_rounds, float* result) {
  Ints levels[2] = {load_ints(kLaneIndices), load_ints(kLaneIndices) << 8};
  for (int i = 0; i < 4; ++i) levels[1].part[i] += uint32_t(num_rounds);
  const auto* inputs = reinterpret_cast<const int8_t*>(kLaneIndices);
  PairSums sums(levels[0], levels[1]);
  for (int round = 0; round < num_rounds; ++round) sums.add(levels, inputs, inputs + 8);
  *result += sum_lanes(to_floats(sums.upper() + sums.lower()));
  return 2.0 * num_rounds * kLanes * 8;
}

}  // namespace headrace::HEADRACE_ISA
