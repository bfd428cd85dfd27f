// How an integer product gets a group's levels. Each way has:
//   kBits                the Dot<> that multiplies them, from 3 to 8
//   kVectors             the vectors in which a group's levels are stored
//   unpack(group, step)  the levels of inputs [4 * step, 4 * step + 4), which have passed through Dot<kBits>::operand
// A way may hold a vector of its own.
#pragma once

#include "kernels/scaled.h"

namespace headrace::HEADRACE_ISA {

// Levels that are stored as they are, without any high bits that are always zero.
template <int Bits, int StoredBits = Bits>
struct PlainLevels {
  static constexpr int kBits = Bits, kVectors = StoredBits;

  explicit PlainLevels(Format) {}

  HEADRACE_INLINE Ints unpack(const uint8_t* group, int step) const {
    return Dot<Bits>::operand(unpack_levels<StoredBits>(group, step));
  }
};

// Nibbles that index a table of levels.
template <int Bits>
struct TableLevels {
  static constexpr int kBits = Bits, kVectors = 4;

  Ints table;

  explicit TableLevels(Format format) : table(Dot<Bits>::operand(load_ints(format.codebook->levels))) {}

  HEADRACE_INLINE Ints unpack(const uint8_t* group, int step) const {
    return look_up_bytes(table, unpack_levels<4>(group, step));
  }
};

}  // namespace headrace::HEADRACE_ISA
