// Passes over a row of logits, from which the sampler is made.
#pragma once

#include "kernels/vector_math.h"

namespace headrace::HEADRACE_ISA {

inline float maximum(const float* x, int n) {
  Floats peaks = splat(-kInfinity);
  Ints magnitudes = splat_int(0);
  for_each_vector(n, [&](int i, int count) {
    const Floats values = load_first(x + i, count, -kInfinity);
    peaks = max(values, peaks);
    magnitudes = max(magnitudes, as_ints(abs(values)));
  });
  return bits_of(as_floats(magnitudes) <= splat(kInfinity)) == 0xffff ? max_lanes(peaks) : __builtin_nanf("");
}

// Sums term(offset, count) in runs of 1024 values: one running sum would drop most of a long tail of small weights.
template <class Term>
HEADRACE_INLINE float sum_terms(int n, Term term) {
  double total = 0;
  for (int first = 0; first < n; first += 1024) {
    Floats sums = splat(0);
    for_each_vector(smaller(1024, n - first), [&](int i, int count) { sums = sums + term(first + i, count); });
    total += sum_lanes(sums);
  }
  return float(total);
}

inline float exponentiate(const float* x, int n, float peak, float temperature, float* out) {
  const Floats inverse = splat(1.0f / temperature);
  return sum_terms(n, [&](int i, int count) {
    const Floats weights = exp((load_first(x + i, count, -kInfinity) - splat(peak)) * inverse);
    store_first(out + i, weights, count);
    return weights;
  });
}

inline float sum_above(const float* x, int n, float threshold) {
  return sum_terms(n, [&](int i, int count) {
    const Floats values = load_first(x + i, count);
    return select(splat(threshold) < values, values, splat(0));
  });
}

inline int count_above(const float* x, int n, float threshold) {
  int total = 0;
  for_each_vector(n, [&](int i, int count) {
    total += __builtin_popcount(bits_of(splat(threshold) < load_first(x + i, count, -kInfinity)));
  });
  return total;
}

inline int find_above(const float* x, int from, int n, float threshold) {
  for (int i = from; i < n; i += kLanes) {
    const uint32_t found = bits_of(splat(threshold) < load_first(x + i, n - i, -kInfinity));
    if (found) return i + __builtin_ctz(found);
  }
  return n;
}

// A token's score is weight / -log(1 - u) for its uniform noise u. That is below weight / u, so this finds every weight
// above the threshold that could beat `score`, and few others, without a logarithm.
inline int find_contender(const float* weights, int from, int n, float threshold, float score, NoiseKey key) {
  const Floats bar = splat(score * 0x1.fep-32f);
  for (int i = from; i < n; i += kLanes) {
    const Floats values = load_first(weights + i, n - i);
    const uint32_t eligible = bits_of(splat(threshold) < values);
    if (!eligible) continue;
    const Ints bits = noise_bits(load_ints(kLaneIndices) + splat_int(i), key, [](uint32_t c) { return splat_int(c); });
    if (const uint32_t found = eligible & bits_of(bar * to_floats(bits) < values)) return i + __builtin_ctz(found);
  }
  return n;
}

}  // namespace headrace::HEADRACE_ISA
