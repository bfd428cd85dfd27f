// Integer products. A group is one part, or two if its halves have a scale each. A part's integer sum is exact, and
// each output adds its parts in order, as
//   total = fma(sum * activation_scale, weight_scale, total)
// followed, in a format with offsets, by fma(sum of the activations, value of the middle level, total).
#pragma once

#include "kernels/tile_levels.h"
#include "kernels/tile_scales.h"
#include "kernels/tiling.h"

namespace headrace::HEADRACE_ISA {

constexpr size_t kBlockGroups = kBlockSize / kGroupSize;

HEADRACE_INLINE Ints four_inputs(const ActivationGroup& group, int step) {
  float bytes;  // whose broadcast needs no vector unit on AMD's processors
  std::memcpy(&bytes, group.values + 4 * step, sizeof bytes);
  return as_ints(splat(bytes));
}

// ActivationGroup::offset for one half.
HEADRACE_INLINE float half_offset(const ActivationGroup& group, int half) {
  const uint32_t sums = group.negated_sums[1 + half];
  return float(8 * (int16_t(sums) + int16_t(sums >> 16))) * group.scale;
}

// A product's operands, and the arithmetic that both ways of covering it share.
template <class Levels, int Parts, class Scales>
struct IntegerProduct {
  static constexpr int kBits = Levels::kBits;
  static constexpr int kSteps = kGroupSize / 4 / Parts;
  // The commonest format cancels its middle in the multiply that scales the sum, which saves one instruction in 20.
  static constexpr bool kFloatMiddle = kBits == 4 && Parts == 1;

  struct Factors {
    Floats scale, middle;
  };

  Levels levels;
  Scales scales;
  size_t stride, group_stride, block_header, num_groups;
  const uint8_t* values;
  const ActivationGroup* x;
  float* out;
  size_t out_stride;

  void prepare(int stream, int panel) const { scales.prepare(stream, panel); }

  static HEADRACE_INLINE Factors factors_of(const Scales& header, int stream, int panel, size_t part) {
    const Floats scale = header.scale(stream, panel, part);
    if constexpr (Scales::kHasOffsets) return {scale, header.template middle<kBits>(stream, panel, part, scale)};
    return {scale, scale};
  }

  static HEADRACE_INLINE Ints begin_part(const ActivationGroup& input, int part) {
    return kFloatMiddle ? splat_int(0) : Dot<kBits>::begin(input.negated_sums[Parts - 1 + part]);
  }

  static HEADRACE_INLINE Floats add_part(Floats total, Ints sums, const ActivationGroup& input, int part,
                                         Factors factors) {
    const Floats sum = to_floats(Dot<kBits>::end(sums)), factor = splat(input.scale);
    total = fma(kFloatMiddle ? fma(sum, factor, splat(input.offset)) : sum * factor, factors.scale, total);
    if constexpr (!Scales::kHasOffsets) return total;
    return fma(splat(Parts == 1 ? input.offset : half_offset(input, part)), factors.middle, total);
  }

  // Steps over the header that lies before group `index`, if it has one, and prefetches as much from further on.
  template <int Streams>
  HEADRACE_INLINE const uint8_t* skip_header(const uint8_t* group, size_t index, size_t apart, int ahead) const {
    if (!Scales::kMayHaveBlocks || index % kBlockGroups || !index) return group;
    for (size_t line = 0; line < block_header; line += sizeof(Ints)) {
      HEADRACE_UNROLL for (int s = 0; s < Streams; ++s) __builtin_prefetch(group + s * apart + ahead + line);
    }
    return group + block_header;
  }
};

// Keeps a few rows' totals in registers, and unpacks the weights again for each tile.
template <class Levels, int Parts, class Scales>
struct IntegerTile : IntegerProduct<Levels, Parts, Scales> {
  static constexpr int kPrefetchBytes = 1024;

  template <int Rows>
  HEADRACE_INLINE void sum_part(const uint8_t* group, int part, const ActivationGroup* inputs, size_t row_groups,
                                Ints (&sums)[Rows]) const {
    HEADRACE_UNROLL for (int r = 0; r < Rows; ++r) sums[r] = this->begin_part(inputs[r * row_groups], part);
    HEADRACE_UNROLL for (int step = part * this->kSteps; step < (part + 1) * this->kSteps; ++step) {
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
            totals.sums[s][r] = this->add_part(totals.sums[s][r], sums[r], inputs[r * row_groups], part, factors);
          }
        }
      }
    }
    totals.put(this->out + row * this->out_stride + panel * kLanes, this->out_stride, spacing);
  }
};

// With 32 registers: keeps one group of two panels unpacked in 16 of them, and sweeps it over many rows, whose totals
// lie in L1. Weights and scales are then unpacked once, and memory is read at an even pace, where only the first of a
// panel's tiles would read any. On Zen 5 that is 1.5 times as fast as tiles for 16 rows, and 1.25 times for 60.
template <class Levels, int Parts, class Scales>
struct IntegerSweep : IntegerProduct<Levels, Parts, Scales> {
  static constexpr int kMaxRows = 72;    // whose totals take 9 KB
  static constexpr int kRowsAtOnce = 4;  // eight chains fill two multipliers with a latency of four
  static constexpr int kPrefetchBytes = 3072;

  struct UnpackedGroup {
    Ints levels[kGroupSize / 4];
    typename IntegerSweep::Factors factors[Parts];
  };

  template <int Rows, int Streams>
  HEADRACE_INLINE void add_rows(const UnpackedGroup (&weights)[Streams], const ActivationGroup* inputs,
                                size_t row_groups, Floats (*totals)[Streams]) const {
    HEADRACE_UNROLL for (int part = 0; part < Parts; ++part) {
      Ints sums[Rows][Streams];
      HEADRACE_UNROLL for (int r = 0; r < Rows; ++r) {
        HEADRACE_UNROLL for (int s = 0; s < Streams; ++s) sums[r][s] = this->begin_part(inputs[r * row_groups], part);
      }
      HEADRACE_UNROLL for (int step = part * this->kSteps; step < (part + 1) * this->kSteps; ++step) {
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
          totals[r][s] = this->add_part(totals[r][s], sums[r][s], input, part, weights[s].factors[part]);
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
        HEADRACE_UNROLL for (int k = 0; k < kGroupSize / 4; ++k) {
          weights[s].levels[k] = this->levels.unpack(group + s * apart, k);
        }
        HEADRACE_UNROLL for (int part = 0; part < Parts; ++part) {
          weights[s].factors[part] = this->factors_of(header, s, panel + s * spacing, i * Parts + part);
        }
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

template <class Levels, int Parts, class Scales>
inline void run_product(const IntegerProduct<Levels, Parts, Scales>& product, int num_rows, int num_panels) {
  const IntegerTile<Levels, Parts, Scales> tile{product};
  if constexpr (kHasManyRegisters) {
    // Tiles read four streams of memory, which is all that counts for one or two rows.
    if (num_rows <= 2) return run_streams<kIntegerTileVectors, 2>(tile, num_rows, num_panels);
    const IntegerSweep<Levels, Parts, Scales> sweep{product};
    const int spacing = num_panels / 2;
    for (int panel = 0; panel < spacing; ++panel) sweep.template run_panels<2>(num_rows, panel, spacing);
    if (num_panels % 2) sweep.template run_panels<1>(num_rows, num_panels - 1, 0);
  } else {
    run_tiles<kIntegerTileVectors>(tile, num_rows, num_panels);
  }
}

}  // namespace headrace::HEADRACE_ISA
