// How an integer product gets a group's levels. Each way has:
//   kBits                the Dot<> that multiplies them, from 3 to 8
//   kVectors             the vectors in which a group's levels are stored
//   unpack(group, step)  the levels of inputs [4 * step, 4 * step + 4), which have passed through Dot<kBits>::operand
// A way may hold a vector of its own.
#pragma once

#include "kernels/scaled.h"

namespace headrace::HEADRACE_ISA {

// Levels that are stored as they are.
template <int Bits>
struct PlainLevels {
  static constexpr int kBits = Bits, kVectors = Bits;

  explicit PlainLevels(Format) {}

  HEADRACE_INLINE Ints unpack(const uint8_t* group, int step) const {
    return Dot<Bits>::operand(unpack_levels<Bits>(group, step));
  }
};

}  // namespace headrace::HEADRACE_ISA
