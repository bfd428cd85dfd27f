// An integer product of a few rows.
#pragma once

#include "kernels/integer_product.h"

namespace headrace::HEADRACE_ISA {

// Keeps a few rows' totals in registers, and unpacks the weights again for each tile.
template <class Levels, int Parts, class Scales>
struct IntegerTile : IntegerProduct<Levels, Parts, Scales> {
  using Arithmetic = typename IntegerTile::Arithmetic;

  static constexpr int kPrefetchBytes = 1024;

  template <int Rows>
  HEADRACE_INLINE void sum_part(const uint8_t* group, int part, const ActivationGroup* inputs, size_t row_groups,
                                Ints (&sums)[Rows]) const {
    HEADRACE_UNROLL for (int r = 0; r < Rows; ++r) sums[r] = Arithmetic::begin_part(inputs[r * row_groups], part);
    HEADRACE_UNROLL for (int step = part * Arithmetic::kSteps; step < (part + 1) * Arithmetic::kSteps; ++step) {
      const Ints levels = this->levels.unpack(group, step);
      HEADRACE_UNROLL for (int r = 0; r < Rows; ++r) {
        sums[r] = Dot<Levels::kBits>::add(sums[r], levels, four_inputs(inputs[r * row_groups], step));
      }
    }
  }

  template <int Rows, int Streams>
  __attribute__((noinline)) void run(int row, int panel, int spacing) const {
    Accumulators<Rows, Streams> totals;
    const Scales header = this->scales;
    const size_t row_groups = this->num_groups, apart = spacing * this->stride, step = this->group_stride;
    const uint8_t* group = this->values + panel * this->stride;
    const ActivationGroup* inputs = this->x + row * row_groups;
    for (size_t i = 0; i < row_groups; ++i, ++inputs, group += step) {
      group = this->template skip_header<Streams>(group, i, apart, kPrefetchBytes);
      HEADRACE_UNROLL for (int s = 0; s < Streams; ++s) {
        // The processor's own prefetching keeps up only with one row of 8-bit weights.
        HEADRACE_UNROLL for (int line = 0; line < (Levels::kVectors < 8 || Rows > 1 ? Levels::kVectors : 0); ++line) {
          __builtin_prefetch(group + s * apart + kPrefetchBytes + line * sizeof(Ints));
        }
        HEADRACE_UNROLL for (int part = 0; part < Parts; ++part) {
          Ints sums[Rows];
          sum_part(group + s * apart, part, inputs, row_groups, sums);
          const auto factors = this->factors_of(header, s, panel + s * spacing, i * Parts + part);
          HEADRACE_UNROLL for (int r = 0; r < Rows; ++r) {
            totals.sums[s][r] = Arithmetic::add_part(totals.sums[s][r], sums[r], inputs[r * row_groups], part, factors);
          }
        }
      }
    }
    totals.put(this->out + row * this->out_stride + panel * kLanes, this->out_stride, spacing);
  }
};

}  // namespace headrace::HEADRACE_ISA
