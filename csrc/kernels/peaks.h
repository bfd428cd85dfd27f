// Loops that only multiply or read, to measure a core's peaks. Their results just keep them from vanishing.
#pragma once

#include "kernels/tiling.h"

namespace headrace::HEADRACE_ISA {

// On Zen 5, eight chains reach only nine tenths of the rate of sixteen.
constexpr int kChains = kHasManyRegisters ? 16 : kFloatTileVectors;

inline double spin_floats(const float* seeds, int num_rounds, float* result) {
  Floats sums[kChains];
  HEADRACE_UNROLL for (int i = 0; i < kChains; ++i) sums[i] = load(seeds + i);
  const Floats factor = splat(seeds[0]);
  for (int round = 0; round < num_rounds; ++round) {
    HEADRACE_UNROLL for (int i = 0; i < kChains; ++i) sums[i] = fma(sums[i], factor, factor);
  }
  HEADRACE_UNROLL for (int i = 0; i < kChains; ++i)* result += sum_lanes(sums[i]);
  return double(num_rounds) * kChains * kLanes;
}

// Each sum is its own next factor, so that no multiply can be shared.
template <int Bits>
inline double spin_integers(const float* seeds, int num_rounds, float* result) {
  Ints sums[kChains];
  HEADRACE_UNROLL for (int i = 0; i < kChains; ++i) sums[i] = load_ints(seeds + i);
  const Ints levels = splat_int(__builtin_bit_cast(uint32_t, seeds[0]));
  for (int round = 0; round < num_rounds; ++round) {
    HEADRACE_UNROLL for (int i = 0; i < kChains; ++i) sums[i] = Dot<Bits>::add(sums[i], levels, sums[i]);
  }
  HEADRACE_UNROLL for (int i = 0; i < kChains; ++i)* result += sum_lanes(to_floats(sums[i]));
  return double(num_rounds) * kChains * kLanes * 4;
}

inline double spin(Number number, const float* seeds, int num_rounds, float* result) {
  if (!is_integer(number)) return spin_floats(seeds, num_rounds, result);
  return (number == Number::int8 ? spin_integers<8> : spin_integers<4>)(seeds, num_rounds, result);
}

// In several streams, as the products read their weights.
inline float read_memory(const uint8_t* from, size_t num_bytes) {
  const size_t stream_bytes = num_bytes / kMaxStreams / sizeof(Ints) * sizeof(Ints);
  Ints bits = splat_int(0);
  for (size_t offset = 0; offset < stream_bytes; offset += sizeof(Ints)) {
    HEADRACE_UNROLL for (int s = 0; s < kMaxStreams; ++s) bits = bits ^ load_ints(from + s * stream_bytes + offset);
  }
  return sum_lanes(to_floats(bits));
}

}  // namespace headrace::HEADRACE_ISA
