#include "weights/records.h"

#include <algorithm>
#include <cstring>

namespace headrace {
namespace {

// Entry i of a row goes to [i][lane]. False if an entry has all the bits of `not_finite`.
template <class T>
bool spread(const uint8_t* from, size_t num_bytes, uint8_t* plane, int lane, T not_finite) {
  bool finite = true;
  for (size_t i = 0; i < num_bytes; i += sizeof(T)) {
    T entry;
    std::memcpy(&entry, from + i, sizeof entry);
    std::memcpy(plane + i * kLanes + lane * sizeof entry, &entry, sizeof entry);
    finite &= (entry & not_finite) != not_finite;
  }
  return finite || !not_finite;
}

bool spread(Number number, const uint8_t* from, size_t num_bytes, uint8_t* plane, int lane) {
  if (number == Number::float32) return spread<uint32_t>(from, num_bytes, plane, lane, 0x7f800000);
  if (number == Number::float16) return spread<uint16_t>(from, num_bytes, plane, lane, 0x7c00);
  if (number == Number::bfloat16) return spread<uint16_t>(from, num_bytes, plane, lane, 0x7f80);
  return spread<uint8_t>(from, num_bytes, plane, lane, number == Number::float8 ? 0x7f : 0);
}

template <int Bits>
void pack_levels(const uint8_t* levels, int num_inputs, uint8_t* to, int lane) {
  for (int first = 0; first < num_inputs; first += kGroupSize, to += Bits * kLanes * sizeof(uint32_t)) {
    uint32_t steps[kGroupSize / 4] = {}, words[Bits] = {};
    if (first + kGroupSize <= num_inputs) {
      std::memcpy(steps, levels + first, kGroupSize);
    } else {
      std::memcpy(steps, levels + first, num_inputs - first);
    }
    HEADRACE_UNROLL for (int step = 0; step < kGroupSize / 4; ++step) {
      HEADRACE_UNROLL for (int index = 0; index < kMaxFields; ++index) {
        const BitField field = level_field(Bits, step, index);
        words[field.vector] |= (steps[step] & field.level_mask()) << (field.bit - field.level_bit);
      }
    }
    HEADRACE_UNROLL for (int vector = 0; vector < Bits; ++vector) {
      const uint32_t word = Bits == 8 ? words[vector] ^ 0x80808080 : words[vector];
      std::memcpy(to + (vector * kLanes + lane) * sizeof word, &word, sizeof word);
    }
  }
}

}  // namespace

bool pack_records(const uint8_t* records, int num_rows, Format format, int num_inputs, uint8_t* panel) {
  const Planes planes = planes_of(format, num_inputs);
  const int bits = bit_width(format.values);
  const auto pack = bits == 4   ? pack_levels<4>
                    : bits == 5 ? pack_levels<5>
                    : bits == 6 ? pack_levels<6>
                                : pack_levels<8>;
  uint8_t* values = panel + values_offset(format, num_inputs);
  bool finite = true;
  for (int lane = 0; lane < num_rows; ++lane, records += record_bytes(format, num_inputs)) {
    const auto plane = [&](Number number, size_t begin, size_t end) {
      finite &= spread(number, records + begin, end - begin, panel + begin * kLanes, lane);
    };
    plane(format.scales, 0, planes.block_scales);
    plane(Number::float16, planes.block_scales, planes.offsets);
    if (format.offsets == Offsets::minima) {
      plane(format.scales, planes.offsets, planes.block_minima);
      plane(Number::float16, planes.block_minima, planes.end);
    } else {
      plane(Number::int8, planes.offsets, planes.end);
    }
    if (format.values == Number::float8) {
      finite &= spread(Number::float8, records + planes.end, num_inputs, values, lane);
    } else {
      pack(records + planes.end, num_inputs, values, lane);
    }
  }
  return finite;
}

}  // namespace headrace
