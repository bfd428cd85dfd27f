// An integer product of many rows.
#pragma once

#include "kernels/integer_product.h"

namespace headrace::HEADRACE_ISA {

// Unpacks one group at a time, and sweeps it over many rows, whose totals lie in L1. Weights and scales are then
// unpacked once, and memory is read at an even pace, where only the first of a panel's tiles would read any. For 16
// rows on Zen 5, that is 1.5 times as fast as tiles with AVX-512, and 1.15 to 1.45 times with AVX2. On Zen 2
// it is 3.5% slower than they are at 4 bits.
template <class Levels, int Parts, class Scales>
struct IntegerSweep : IntegerProduct<Levels, Parts, Scales> {
  using Arithmetic = typename IntegerSweep::Arithmetic;
  using UnpackedGroup = typename Arithmetic::UnpackedGroup;

  static constexpr int kMaxRows = 72;    // whose totals take 9 KB
  static constexpr int kRowsAtOnce = 4;  // eight chains fill two multipliers with a latency of four
  static constexpr int kPrefetchBytes = 3072;

  template <int Rows, int Streams>
  HEADRACE_INLINE void add_rows(const UnpackedGroup (&weights)[Streams], const ActivationGroup* inputs,
                                size_t row_groups, Floats (*totals)[Streams]) const {
    HEADRACE_UNROLL for (int part = 0; part < Parts; ++part) {
      Ints sums[Rows][Streams];
      HEADRACE_UNROLL for (int r = 0; r < Rows; ++r) {
        HEADRACE_UNROLL for (int s = 0; s < Streams; ++s) sums[r][s] =
            Arithmetic::begin_part(inputs[r * row_groups], part);
      }
      HEADRACE_UNROLL for (int step = part * Arithmetic::kSteps; step < (part + 1) * Arithmetic::kSteps; ++step) {
        HEADRACE_UNROLL for (int r = 0; r < Rows; ++r) {
          const Ints four = four_inputs(inputs[r * row_groups], step);
          HEADRACE_UNROLL for (int s = 0; s < Streams; ++s) {
            sums[r][s] = Dot<Levels::kBits>::add(sums[r][s], weights[s].levels[step], four);
          }
        }
      }
      HEADRACE_UNROLL for (int r = 0; r < Rows; ++r) {
        const ActivationGroup input = inputs[r * row_groups];  // a copy, which the stores cannot alias
        HEADRACE_UNROLL for (int s = 0; s < Streams; ++s) {
          totals[r][s] = Arithmetic::add_part(totals[r][s], sums[r][s], input, part, weights[s].factors[part]);
        }
      }
    }
  }

  template <int Streams>
  __attribute__((noinline)) void run(int row, int num_rows, int panel, int spacing) const {
    Floats totals[kMaxRows][Streams];
    for (int r = 0; r < num_rows; ++r) {
      HEADRACE_UNROLL for (int s = 0; s < Streams; ++s) totals[r][s] = splat(0);
    }
    const Scales header = this->scales;
    const size_t row_groups = this->num_groups, apart = spacing * this->stride, step = this->group_stride;
    const uint8_t* group = this->values + panel * this->stride;
    const ActivationGroup* inputs = this->x + row * row_groups;
    for (size_t i = 0; i < row_groups; ++i, ++inputs, group += step) {
      group = this->template skip_header<Streams>(group, i, apart, kPrefetchBytes);
      UnpackedGroup weights[Streams];
      HEADRACE_UNROLL for (int s = 0; s < Streams; ++s) {
        HEADRACE_UNROLL for (int line = 0; line <= Levels::kVectors; ++line) {  // the last line is for an inline scale
          __builtin_prefetch(group + s * apart + kPrefetchBytes + line * sizeof(Ints));
        }
        this->unpack(header, s, panel + s * spacing, group + s * apart, i, weights[s]);
      }
      int r = 0;
      for (; r + kRowsAtOnce <= num_rows; r += kRowsAtOnce) {
        add_rows<kRowsAtOnce>(weights, inputs + r * row_groups, row_groups, totals + r);
      }
      for (; r < num_rows; ++r) add_rows<1>(weights, inputs + r * row_groups, row_groups, totals + r);
    }
    for (int r = 0; r < num_rows; ++r) {
      float* to = this->out + (row + r) * this->out_stride + panel * kLanes;
      HEADRACE_UNROLL for (int s = 0; s < Streams; ++s) store(to + s * spacing * kLanes, totals[r][s]);
    }
  }

  template <int Streams>
  void run_panels(int num_rows, int panel, int spacing) const {
    for (int s = 0; s < Streams; ++s) this->prepare(s, panel + s * spacing);
    const int share = round_up(ceil_div(num_rows, ceil_div(num_rows, kMaxRows)), kRowsAtOnce);
    for (int row = 0; row < num_rows; row += share) run<Streams>(row, smaller(share, num_rows - row), panel, spacing);
  }
};

}  // namespace headrace::HEADRACE_ISA
