// How a matrix lies in memory: a run of panels of 16 outputs, one output to a lane.
#pragma once

#include <cstddef>
#include <cstdint>

#include "simd/common.h"

namespace headrace {

// Static, so that no copy compiled for a wider instruction set can be linked into other code.
static constexpr int ceil_div(int a, int b) { return a / b + (a % b != 0); }
static constexpr int round_up(int a, int multiple) { return ceil_div(a, multiple) * multiple; }

enum class Number { float32, float16, bfloat16, float8, int8, int6, int5, int4 };

static constexpr bool is_integer(Number number) { return number >= Number::int8; }
static constexpr bool is_scaled(Number number) { return number >= Number::float8; }
static constexpr int bit_width(Number number) {
  constexpr int kWidths[] = {32, 16, 16, 8, 8, 6, 5, 4};
  return kWidths[static_cast<int>(number)];
}
static constexpr int middle_level(Number number) { return 1 << (bit_width(number) - 1); }

constexpr int kGroupSize = 32;   // inputs that are packed, and activations that are rounded, together
constexpr int kBlockSize = 256;  // inputs under one block scale

// An integer weight is stored as an unsigned level. Its value is:
enum class Offsets {
  none,         // scale * (level - middle)
  zero_points,  // scale * (level - middle - zero point), the zero point being an int8
  minima,       // scale * level + minimum, the minimum being stored like the scale
};

// Most of GGUF's small types store codes that are narrower than the levels they stand for.
enum class Coding {
  none,
  two_bits,    // the int4 levels from 0 to 3. An int8 scale and its negated minimum are the two nibbles of one byte.
  three_bits,  // the int4 levels from 4 to 11, less 4
  table,       // nibbles, which index Codebook::levels
  // Indices of Codebook::entries, and a sign for each input: see Grid.
  iq2_xxs,
  iq2_xs,
  iq2_s,
  iq3_xxs,
  iq3_s,
};
static constexpr bool is_grid(Coding coding) { return coding > Coding::table; }

struct alignas(64) Codebook {
  int8_t levels[4 * 16];  // the same 16, four times over
  // A grid's entries, each as the places in `levels` of its magnitudes. Bit 3 of a place negates the level.
  uint16_t entries[1024];
};

// A block of a grid has a header like any other, whose scales are odd numbers. A scale is negated where the span's
// levels have an odd common factor. Then come the vectors that hold the indices' high bits, and then for each group
// a vector of signs and one or two vectors of the indices' low bytes.
struct Grid {
  int high_bits;     // of an index, beyond 8
  int entry_inputs;  // 8 magnitudes of two bits, or 4 of four bits
  float unit;        // a factor in every scale

  constexpr int num_entries() const { return 256 << high_bits; }
  constexpr int high_vectors() const { return kBlockSize / entry_inputs * high_bits / 32; }
  constexpr int group_vectors() const { return 1 + kGroupSize / entry_inputs / 4; }
  constexpr int block_vectors() const { return high_vectors() + kBlockSize / kGroupSize * group_vectors(); }
};
static constexpr Grid grid_of(Coding coding) {
  constexpr Grid kGrids[] = {{0, 8, 0.125f}, {1, 8, 0.125f}, {2, 8, 0.125f}, {0, 4, 0.25f}, {1, 4, 1}};
  return kGrids[static_cast<int>(coding) - static_cast<int>(Coding::iq2_xxs)];
}

// All but `values` apply to scaled numbers only.
struct Format {
  Number values;
  Number scales = Number::float16;  // a float; or int8, which multiplies its block's float16
  int span = kGroupSize;            // inputs to a scale: 16, or a multiple of 32
  Offsets offsets = Offsets::none;
  bool rotated = false;  // each group is stored multiplied by the 32-point Hadamard matrix
  Coding coding = Coding::none;
  const Codebook* codebook = nullptr;  // of a table or a grid

  bool operator==(const Format&) const = default;
};

// The bits that a weight takes, but for its scale. A grid counts as the table that it is decoded to.
static constexpr int stored_bits(Format format) {
  if (format.coding == Coding::none) return bit_width(format.values);
  return format.coding == Coding::two_bits ? 2 : format.coding == Coding::three_bits ? 3 : 4;
}

// Where a row's planes start, in bytes. A panel has the same planes with 16 lanes to each entry, and then its values.
struct Planes {
  size_t block_scales, offsets, block_minima, end;  // the scales come first
};
static constexpr Planes planes_of(Format format, int num_inputs) {
  if (!is_scaled(format.values)) return {};
  const size_t num_spans = ceil_div(num_inputs, format.span), scales = num_spans * bit_width(format.scales) / 8;
  const size_t blocks = format.scales == Number::int8 ? ceil_div(num_inputs, kBlockSize) * sizeof(Half) : 0;
  const size_t offsets = scales + blocks;
  if (format.coding == Coding::two_bits) return {scales, offsets, offsets, offsets + blocks};
  if (format.offsets == Offsets::minima) return {scales, offsets, offsets + scales, 2 * offsets};
  return {scales, offsets, offsets, offsets + (format.offsets == Offsets::zero_points ? num_spans : 0)};
}

// Where a group's one plane is a 16-bit scale, that lies just before the group. The panel is then read as one stream,
// which makes decoding about 5% faster.
static constexpr size_t inline_scale_bytes(Format format) {
  const bool is_inline = is_integer(format.values) && bit_width(format.scales) == 16 && format.span == kGroupSize &&
                         format.offsets == Offsets::none;
  return is_inline * kLanes * sizeof(Half);
}

// Under int8 scales, each block of 256 inputs has its own planes just before its groups, for the same reason.
static constexpr size_t block_header_bytes(Format format) {
  return format.scales == Number::int8 ? planes_of(format, kBlockSize).end * kLanes : 0;
}

// Floats lie as [input][16]. A group of integers is stored_bits vectors whose lanes hold four consecutive inputs.
static constexpr size_t group_stride(Format format) {
  if (is_grid(format.coding)) return grid_of(format.coding).block_vectors() * 4 * kLanes / (kBlockSize / kGroupSize);
  return kGroupSize * kLanes * stored_bits(format) / 8 + inline_scale_bytes(format);
}
static constexpr size_t scale_stride(Format format) {
  return inline_scale_bytes(format) ? group_stride(format) : kLanes * bit_width(format.scales) / 8;
}
// Of the group that begins with input `first`.
static constexpr size_t values_offset(Format format, int num_inputs, int first = 0) {
  if (const size_t header = block_header_bytes(format))
    return (first / kBlockSize + 1) * header + first / kGroupSize * group_stride(format);
  const size_t header = inline_scale_bytes(format) ? inline_scale_bytes(format)
                                                   : (planes_of(format, num_inputs).end * kLanes + 63) / 64 * 64;
  return header + first / kGroupSize * group_stride(format);
}
static constexpr size_t panel_bytes(Format format, int num_inputs) {
  if (!is_scaled(format.values)) return size_t(num_inputs) * kLanes * bit_width(format.values) / 8;
  return values_offset(format, num_inputs, num_inputs - 1) + group_stride(format) - inline_scale_bytes(format);
}

// Bits [level_bit, level_bit + width) of a level lie from `bit` on in a byte of the group's vector `vector`.
struct BitField {
  int vector, bit, level_bit, width;

  constexpr uint32_t level_mask() const { return (((1u << width) - 1) << level_bit) * 0x01010101u; }
};
constexpr int kMaxFields = 3;

// A group's inputs [4 * step, 4 * step + 4). Most steps are one field, which unpacks in one instruction.
// int8 levels are stored less their middle, as signed bytes.
static constexpr BitField level_field(int bits, int step, int index) {
  if (bits == 2) return {step / 4, step % 4 * 2, 0, index ? 0 : 2};
  if (bits == 3 && step < 6) return {step / 2, step % 2 * 3, 0, index ? 0 : 3};
  if (bits == 3) return index ? BitField{2, step, 2, index == 1} : BitField{step - 6, 6, 0, 2};
  if (bits == 4) return {step / 2, step % 2 * 4, 0, index ? 0 : 4};
  if (step < bits) return {step, 0, 0, index ? 0 : bits};
  if (bits == 6) return {(step - 6) * 3 + index, 6, 2 * index, 2};
  if (index == 0) return {(step - 5) * 2, 5, 0, 3};
  if (step < 7) return {(step - 5) * 2 + 1, 6, 3, index == 1 ? 2 : 0};
  return {2 * index - 1, 5, 2 + index, 1};
}

struct Panels {
  const uint8_t* data;
  Format format;
  int num_panels;
  int num_inputs;
};

// What a product reads: floats, or groups of 8-bit integers, which are rotated if the weights are.
enum class Rounding { none, plain, rotated };

// 32 activations of one row, rounded to [-127, 127].
struct ActivationGroup {
  int8_t values[kGroupSize];
  float scale;
  float offset;  // -8 * scale * sum(values), which cancels int4's middle
  // Minus the sums of the values at 0, 1, 4, 5, ... and at 2, 3, 6, 7, ..., as two int16: of all, and of each half.
  uint32_t negated_sums[3];
};

}  // namespace headrace
