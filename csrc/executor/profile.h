// What a step's stages have done, and what this machine could do at most.
#pragma once

#include <array>

#include "runtime/runtime.h"

namespace headrace {

// The multiply-adds are by kind: floats, 8-bit weights, and narrower ones.
struct Work {
  double seconds = 0, bytes = 0;
  std::array<double, 3> products{};
  uint64_t num_barriers = 0;

  void add(Panels weights, int num_rows, bool in_integers, bool reads = true) {
    const int kind = !in_integers ? 0 : weights.format.values == Number::int8 ? 1 : 2;
    products[kind] += double(weights.num_panels) * kLanes * weights.num_inputs * num_rows;
    bytes += reads * double(weights.num_panels) * panel_bytes(weights.format, weights.num_inputs);
  }
  void operator+=(const Work& other) {
    seconds += other.seconds;
    bytes += other.bytes;
    num_barriers += other.num_barriers;
    for (size_t kind = 0; kind < products.size(); ++kind) products[kind] += other.products[kind];
  }
};

// The most of each that all the threads do in one second. It reads `memory_bytes` of fresh memory.
Work measure_peaks(Runtime& runtime, size_t memory_bytes);

// Whether 8-bit weights multiply about as fast as narrower ones. Without a dot product of bytes they take twice as
// long.
bool multiplies_bytes_at_full_rate(const Kernels& kernels);

}  // namespace headrace
