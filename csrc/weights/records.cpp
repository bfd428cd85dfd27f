#include "weights/records.h"

#include <algorithm>
#include <cstring>

namespace headrace {
namespace {

// A row's entries go `stride` apart. False if one has all the bits of `not_finite`.
template <class T>
bool spread(const uint8_t* from, size_t num_bytes, uint8_t* to, size_t stride, T not_finite) {
  bool finite = true;
  for (size_t i = 0; i < num_bytes; i += sizeof(T), to += stride) {
    T entry;
    std::memcpy(&entry, from + i, sizeof entry);
    std::memcpy(to, &entry, sizeof entry);
    finite &= (entry & not_finite) != not_finite;
  }
  return finite || !not_finite;
}

// Into a lane of each of the plane's vectors, which are side by side unless a stride is given.
bool spread(Number number, const uint8_t* from, size_t num_bytes, uint8_t* plane, int lane, size_t stride = 0) {
  uint8_t* to = plane + lane * bit_width(number) / 8;
  if (!stride) stride = kLanes * bit_width(number) / 8;
  if (number == Number::float32) return spread<uint32_t>(from, num_bytes, to, stride, 0x7f800000);
  if (number == Number::float16) return spread<uint16_t>(from, num_bytes, to, stride, 0x7c00);
  if (number == Number::bfloat16) return spread<uint16_t>(from, num_bytes, to, stride, 0x7f80);
  return spread<uint8_t>(from, num_bytes, to, stride, number == Number::float8 ? 0x7f : 0);
}

using Words = uint32_t __attribute__((vector_size(16)));

// Word i of each row, for i from 0 to 3.
HEADRACE_INLINE void transpose(const Words (&rows)[4], Words* columns) {
  const Words low[] = {__builtin_shufflevector(rows[0], rows[1], 0, 4, 1, 5),
                       __builtin_shufflevector(rows[2], rows[3], 0, 4, 1, 5)};
  const Words high[] = {__builtin_shufflevector(rows[0], rows[1], 2, 6, 3, 7),
                        __builtin_shufflevector(rows[2], rows[3], 2, 6, 3, 7)};
  columns[0] = __builtin_shufflevector(low[0], low[1], 0, 1, 4, 5);
  columns[1] = __builtin_shufflevector(low[0], low[1], 2, 3, 6, 7);
  columns[2] = __builtin_shufflevector(high[0], high[1], 0, 1, 4, 5);
  columns[3] = __builtin_shufflevector(high[0], high[1], 2, 3, 6, 7);
}

// Four lanes of a group, from four runs of 32 levels.
template <int Bits>
HEADRACE_INLINE void pack_lanes(const uint8_t* levels, size_t stride, uint8_t* to) {
  Words steps[kGroupSize / 4], words[Bits] = {};
  HEADRACE_UNROLL for (int half = 0; half < 2; ++half) {
    Words rows[4];
    HEADRACE_UNROLL for (int i = 0; i < 4; ++i)
        std::memcpy(&rows[i], levels + i * stride + half * sizeof(Words), sizeof(Words));
    transpose(rows, steps + 4 * half);
  }
  HEADRACE_UNROLL for (int step = 0; step < kGroupSize / 4; ++step) {
    HEADRACE_UNROLL for (int index = 0; index < kMaxFields; ++index) {
      const BitField field = level_field(Bits, step, index);
      if (field.width) words[field.vector] |= (steps[step] & field.level_mask()) << (field.bit - field.level_bit);
    }
  }
  HEADRACE_UNROLL for (int vector = 0; vector < Bits; ++vector) {
    const Words word = words[vector] ^ (Bits == 8 ? 0x80808080 : 0);
    std::memcpy(to + vector * kLanes * sizeof(uint32_t), &word, sizeof word);
  }
}

template <int Bits>
void pack_levels(const uint8_t* levels, size_t stride, int num_rows, int num_inputs, Format format, uint8_t* panel) {
  uint8_t* to = panel;
  for (int first = 0; first < num_inputs; first += kGroupSize, to += group_stride(format)) {
    if (first % kBlockSize == 0) to = panel + values_offset(format, num_inputs, first);
    for (int lane = 0; lane < num_rows; lane += 4) {
      const uint8_t* from = levels + lane * stride + first;
      if (lane + 4 <= num_rows && first + kGroupSize <= num_inputs) {
        pack_lanes<Bits>(from, stride, to + lane * sizeof(uint32_t));
        continue;
      }
      uint8_t padded[4][kGroupSize] = {};
      for (int i = 0; i < std::min(4, num_rows - lane); ++i)
        std::memcpy(padded[i], from + i * stride, std::min(kGroupSize, num_inputs - first));
      pack_lanes<Bits>(&padded[0][0], kGroupSize, to + lane * sizeof(uint32_t));
    }
  }
}

void pack_grid(const uint8_t* words, size_t stride, int num_rows, int num_inputs, Format format, uint8_t* panel) {
  const size_t num_bytes = grid_of(format.coding).block_vectors() * sizeof(uint32_t);
  for (int first = 0; first < num_inputs; first += kBlockSize) {
    uint8_t* to = panel + values_offset(format, num_inputs, first);
    for (int lane = 0; lane < num_rows; ++lane) {
      spread<uint32_t>(words + lane * stride + first, num_bytes, to + lane * sizeof(uint32_t),
                       kLanes * sizeof(uint32_t), 0);
    }
  }
}

// A record's planes, into the header of each block.
bool spread_by_block(const uint8_t* record, Format format, int num_inputs, uint8_t* panel, int lane) {
  const Planes whole = planes_of(format, num_inputs), each = planes_of(format, kBlockSize);
  bool finite = true;
  const auto plane = [&](Number number, size_t from, size_t end, size_t first, size_t last) {
    for (int input = 0; from < end; from += last - first, input += kBlockSize) {
      uint8_t* header = panel + values_offset(format, num_inputs, input) - block_header_bytes(format);
      finite &= spread(number, record + from, std::min(last - first, end - from), header + first * kLanes, lane);
    }
  };
  const size_t ends[2][4] = {{whole.block_scales, whole.offsets, whole.block_minima, whole.end},
                             {each.block_scales, each.offsets, each.block_minima, each.end}};
  for (int i = 0; i < 4; ++i) {
    const bool is_half = i == 1 || (i == 3 && format.offsets == Offsets::minima);
    plane(is_half ? Number::float16 : Number::int8, i ? ends[0][i - 1] : 0, ends[0][i], i ? ends[1][i - 1] : 0,
          ends[1][i]);
  }
  return finite;
}

}  // namespace

bool pack_records(const uint8_t* records, int num_rows, Format format, int num_inputs, uint8_t* panel) {
  const Planes planes = planes_of(format, num_inputs);
  const int bits = stored_bits(format);
  const auto pack = is_grid(format.coding) ? pack_grid
                    : bits == 2            ? pack_levels<2>
                    : bits == 3            ? pack_levels<3>
                    : bits == 4            ? pack_levels<4>
                    : bits == 5            ? pack_levels<5>
                    : bits == 6            ? pack_levels<6>
                                           : pack_levels<8>;
  uint8_t* values = panel + values_offset(format, num_inputs);
  const size_t stride = record_bytes(format, num_inputs);
  if (is_integer(format.values)) pack(records + planes.end, stride, num_rows, num_inputs, format, panel);
  bool finite = true;
  for (int lane = 0; lane < num_rows; ++lane, records += stride) {
    if (block_header_bytes(format)) {
      finite &= spread_by_block(records, format, num_inputs, panel, lane);
      continue;
    }
    finite &= spread(format.scales, records, planes.block_scales, panel, lane, scale_stride(format));
    finite &= spread(format.offsets == Offsets::minima ? format.scales : Number::int8, records + planes.offsets,
                     planes.end - planes.offsets, panel + planes.offsets * kLanes, lane);
    if (format.values == Number::float8)
      finite &= spread(Number::float8, records + planes.end, num_inputs, values, lane);
  }
  return finite;
}

}  // namespace headrace
