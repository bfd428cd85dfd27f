// Reads GGUF's IQ1, IQ2 and IQ3 blocks, whose indices choose runs of 4 or 8 values from a grid, into records.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "runtime/checks.h"
#include "weights/level_blocks.h"

namespace headrace::blocks {

// One type's grid, which comes from the gguf package. It is set once, and then lasts as long as the process.
struct GridValues {
  bool is_set = false;
  int8_t values[2048 * 8] = {};
  uint8_t odd_factors[1024] = {};  // the greatest that each entry's values have in common
  Codebook codebook = {};
};

// The nibble of a table's vector that holds each of its eight inputs.
constexpr int nibble_of(int input) { return input % 4 * 2 + input / 4; }

inline void fill_codebook(GridValues& grid, Grid shape, std::span<const int8_t> values) {
  std::vector<int8_t> magnitudes(values.begin(), values.end());
  std::ranges::sort(magnitudes);
  magnitudes.erase(std::unique(magnitudes.begin(), magnitudes.end()), magnitudes.end());
  if (shape.entry_inputs == 8) magnitudes.push_back(1);  // which a span of one odd magnitude is reduced to
  require(magnitudes[0] > 0 && magnitudes.size() <= (shape.entry_inputs == 8 ? 4u : 8u), "a grid of a few magnitudes");
  magnitudes.resize(8);
  for (int i = 0; i < 64; ++i) grid.codebook.levels[i] = i & 8 ? -magnitudes[i % 8] : magnitudes[i % 8];
  for (int index = 0; index < shape.num_entries(); ++index) {
    unsigned factor = 0;
    for (int input = 0; input < shape.entry_inputs; ++input) {
      const int value = values[index * shape.entry_inputs + input], nibble = nibble_of(input);
      const int bit = shape.entry_inputs == 8 ? nibble % 4 * 4 + nibble / 4 * 2 : input % 2 * 8 + input / 2 * 4;
      grid.codebook.entries[index] |= (std::ranges::find(magnitudes, value) - magnitudes.begin()) << bit;
      factor = std::gcd(factor, value);
    }
    grid.odd_factors[index] = factor >> std::countr_zero(factor);
  }
}

inline void set_values(GridValues& grid, Grid shape, std::span<const int8_t> values) {
  require(values.size() == size_t(shape.num_entries() * shape.entry_inputs), "a value for each place in the grid",
          values.size());
  if (grid.is_set) return require(std::equal(values.begin(), values.end(), grid.values), "the same grid as before");
  const bool is_ternary = shape.num_entries() > 1024;
  for (const int value : values) checked_range(value, is_ternary ? -1 : 1, is_ternary ? 1 : 63, "values in a grid");
  if (!is_ternary) fill_codebook(grid, shape, values);
  std::ranges::copy(values, grid.values);
  grid.is_set = true;
}

template <Coding Kind>
inline GridValues grid_values;

// IQ1's grid, whose values are -1, 0 and 1.
constexpr Grid kTernaryGrid{3, 8, 0.125f};
inline GridValues ternary_values;

// An IQ2 or IQ3 block. A weight is scale * Grid::unit * (2 * its span's nibble + 1) * a magnitude * a sign.
struct GridBlock {
  uint16_t indices[kBlockSize / 4];
  uint8_t signs[kBlockSize / 8];  // a bit for each input
  uint8_t nibbles[kBlockSize / 16];
};

// Seven signs are stored, and the eighth makes the number of negative ones even.
inline uint8_t with_parity(unsigned signs) { return signs % 128 | __builtin_parity(signs % 128) << 7; }

// IQ2_XXS and IQ3_XXS keep a group's signs and its scale in one word.
inline void read_signs_and_scale(const uint8_t* from, int group, GridBlock& block) {
  const uint32_t word = read<uint32_t>(from);
  for (int i = 0; i < 4; ++i) block.signs[4 * group + i] = with_parity(word >> 7 * i);
  block.nibbles[group] = word >> 28;
}

inline void read_nibbles(const uint8_t* from, int count, GridBlock& block) {
  for (int i = 0; i < count; ++i) block.nibbles[i] = from[i / 2] >> i % 2 * 4 & 15;
}

// `from` is what follows the block's scale.
template <Coding Kind>
GridBlock parse(const uint8_t* from) {
  GridBlock block;
  if constexpr (Kind == Coding::iq2_xxs) {
    for (int i = 0; i < 32; ++i) block.indices[i] = from[i / 4 * 8 + i % 4];
    for (int group = 0; group < 8; ++group) read_signs_and_scale(from + 8 * group + 4, group, block);
  } else if constexpr (Kind == Coding::iq2_xs) {
    for (int i = 0; i < 32; ++i) {
      block.indices[i] = read<uint16_t>(from + 2 * i) % 512;
      block.signs[i] = with_parity(from[2 * i + 1] >> 1);
    }
    read_nibbles(from + 64, 16, block);
  } else if constexpr (Kind == Coding::iq2_s) {
    for (int i = 0; i < 32; ++i) block.indices[i] = from[i] | (from[64 + i / 4] >> i % 4 * 2 & 3) << 8;
    std::memcpy(block.signs, from + 32, sizeof block.signs);
    read_nibbles(from + 72, 16, block);
  } else if constexpr (Kind == Coding::iq3_xxs) {
    std::copy_n(from, 64, block.indices);
    for (int group = 0; group < 8; ++group) read_signs_and_scale(from + 64 + 4 * group, group, block);
  } else {
    for (int i = 0; i < 64; ++i) block.indices[i] = from[i] | (from[64 + i / 8] >> i % 8 & 1) << 8;
    std::memcpy(block.signs, from + 72, sizeof block.signs);
    read_nibbles(from + 104, 8, block);
  }
  return block;
}

// For each byte of signs, its bits in the lowest bits of their inputs' nibbles.
constexpr auto kSpreadSigns = [] {
  std::array<uint32_t, 256> spread{};
  for (uint32_t signs = 0; signs < 256; ++signs) {
    for (int input = 0; input < 8; ++input) spread[signs] |= (signs >> input & 1) << 4 * nibble_of(input);
  }
  return spread;
}();

// In place of the block's levels, this writes its lane of each vector, which kernels/grids.h then reads.
template <Coding Kind, int Span>
void unpack_grid(const uint8_t* from, BlockTarget to) {
  constexpr Grid kGrid = grid_of(Kind);
  constexpr int kSpanEntries = Span / kGrid.entry_inputs, kGroupEntries = kGroupSize / kGrid.entry_inputs;
  const GridBlock block = parse<Kind>(from + sizeof(Half));
  copy_half(to.block_scale, from);
  for (int span = 0; span < kBlockSize / Span; ++span) {
    int factor = grid_values<Kind>.odd_factors[block.indices[span * kSpanEntries]];
    for (int i = 1; i < kSpanEntries && factor > 1; ++i)
      factor = std::gcd(factor, grid_values<Kind>.odd_factors[block.indices[span * kSpanEntries + i]]);
    to.scales[span] = (2 * block.nibbles[span] + 1) * (factor > 1 ? -1 : 1);
  }
  uint32_t words[kGrid.block_vectors()] = {};
  for (int group = 0; group < kBlockSize / kGroupSize; ++group) {
    uint32_t* own = words + kGrid.high_vectors() + group * kGrid.group_vectors();
    HEADRACE_UNROLL for (int i = 0; i < 4; ++i) own[0] |= kSpreadSigns[block.signs[4 * group + i]] << i;
    HEADRACE_UNROLL for (int i = 0; i < kGroupEntries; ++i) {
      const uint32_t index = block.indices[group * kGroupEntries + i];
      const int half = i % 2 * 16, high_bit = (group * kGroupEntries + i) / 2 * kGrid.high_bits;
      own[1 + i / 4] |= index % 256 << (half + i / 2 % 2 * 8);
      if (kGrid.high_bits) words[high_bit / 16] |= index / 256 << (half + high_bit % 16);
    }
  }
  std::memcpy(to.levels, words, sizeof words);
}

template <Coding Kind, Number Values, int Span>
void widen_grid(const uint8_t* from, BlockTarget to) {
  constexpr int kInputs = grid_of(Kind).entry_inputs;
  const GridBlock block = parse<Kind>(from + sizeof(Half));
  const float unit = widen(read<Half>(from)) * grid_of(Kind).unit;
  for (int span = 0; span < kBlockSize / Span; ++span) {
    int8_t values[Span];
    for (int i = 0, input = span * Span; i < Span; ++i, ++input) {
      const int magnitude = grid_values<Kind>.values[block.indices[input / kInputs] * kInputs + i % kInputs];
      values[i] = magnitude * (1 - 2 * (block.signs[input / 8] >> i % 8 & 1));
    }
    put_span<Values, Number::float32>(values, unit * (2 * block.nibbles[span] + 1), span, to);
  }
}

// An IQ1 entry in eighths, moved by one eighth.
inline void read_ternary(int index, bool is_lowered, int8_t* values) {
  using Entry = int8_t __attribute__((vector_size(8)));
  const Entry entry = read<Entry>(reinterpret_cast<const uint8_t*>(ternary_values.values) + 8 * index);
  const Entry moved = entry * 8 + int8_t(1 - 2 * is_lowered);
  std::memcpy(values, &moved, sizeof moved);
}

// The scale, the indices' low bytes, and for each group a word of high bits, a 3-bit scale and the direction.
inline void widen_iq1_s(const uint8_t* block, BlockTarget to) {
  const float unit = widen(read<Half>(block)) * kTernaryGrid.unit;
  for (int span = 0; span < 8; ++span) {
    const int word = read<uint16_t>(block + 34 + 2 * span);
    int8_t values[32];
    for (int i = 0; i < 4; ++i)
      read_ternary(block[2 + 4 * span + i] | (word >> 3 * i & 7) << 8, word >> 15, values + 8 * i);
    put_span<Number::int5, Number::float32>(values, unit * (2 * (word >> 12 & 7) + 1), span, to);
  }
}

// The indices' low bytes, a nibble for each with its high bits and its direction, and four words. Each word has four
// 3-bit scales and a quarter of the block's scale.
inline void widen_iq1_m(const uint8_t* block, BlockTarget to) {
  const auto words = read<std::array<uint16_t, 4>>(block + 48);
  Half scale{};
  for (int i = 0; i < 4; ++i) scale.bits |= words[i] >> 12 << 4 * i;
  const float unit = widen(scale) * kTernaryGrid.unit;
  for (int span = 0; span < 16; ++span) {
    int8_t values[16];
    for (int i = 0; i < 2; ++i) {
      const int nibble = block[32 + span] >> 4 * i;
      read_ternary(block[2 * span + i] | (nibble & 7) << 8, nibble & 8, values + 8 * i);
    }
    put_span<Number::int5, Number::float32>(values, unit * (2 * (words[span / 4] >> span % 4 * 3 & 7) + 1), span, to);
  }
}

}  // namespace headrace::blocks
