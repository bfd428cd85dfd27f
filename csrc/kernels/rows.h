// Operations on one row.
#pragma once

#include "kernels/vector_math.h"

namespace headrace::HEADRACE_ISA {

// One stage of the Hadamard transform across lanes.
template <int Distance>
HEADRACE_INLINE Floats butterfly(Floats x) {
  const Ints negate = (load_ints(kLaneIndices) & splat_int(Distance)) << (31 - __builtin_ctz(Distance));
  return exchange<Distance>(x) + as_floats(as_ints(x) ^ negate);
}
HEADRACE_INLINE Floats rotate_across_lanes(Floats x) {
  return butterfly<8>(butterfly<4>(butterfly<2>(butterfly<1>(x))));
}

inline void quantize(const float* x, int n, ActivationGroup* out) {
  for (int i = 0; i < n; i += kGroupSize, ++out) {
    const Floats a = rotate_across_lanes(load_first(x + i, n - i));
    const Floats b = n - i > kLanes ? rotate_across_lanes(load_first(x + i + kLanes, n - i - kLanes)) : splat(0);
    const Floats low = a + b, high = a - b;
    // Compared as integers NaN is the largest magnitude, so it reaches the scale and is not lost in the rounding.
    const auto larger = [](Floats p, Floats q) { return as_floats(max(as_ints(p), as_ints(q))); };
    const float peak = first_lane(reduce(larger(abs(low), abs(high)), larger));
    const Floats inverse = splat(peak > 1e-30f ? 127.0f / peak : 0.0f);
    const Ints low_levels = round_to_ints(low * inverse), high_levels = round_to_ints(high * inverse);
    store_bytes(out->values, low_levels, high_levels);
    out->scale = peak * (1.0f / (127 * kGroupSize));
    const auto add_ints = [](Floats p, Floats q) { return as_floats(as_ints(p) + as_ints(q)); };
    const float sum = first_lane(reduce(as_floats(low_levels + high_levels), add_ints));
    out->start = kMagicBits - 8 * __builtin_bit_cast(uint32_t, sum);
  }
}

inline void norm(const float* x, int n, const float* weight, const float* bias, float eps, bool centered, float* out) {
  float mean = 0;
  if (centered) {
    Floats sums = splat(0);
    for_each_vector(n, [&](int i, int count) { sums = sums + load_first(x + i, count); });
    mean = sum_lanes(sums) / float(n);
  }
  const auto deviation = [&](int i, int count) { return load_first(x + i, count, mean) - splat(mean); };
  Floats squares = splat(0);
  for_each_vector(n, [&](int i, int count) { squares = fma(deviation(i, count), deviation(i, count), squares); });
  const Floats inverse = splat(1.0f / __builtin_sqrtf(sum_lanes(squares) / float(n) + eps));
  for_each_vector(n, [&](int i, int count) {
    const Floats scaled = deviation(i, count) * inverse * load_first(weight + i, count);
    store_first(out + i, bias ? scaled + load_first(bias + i, count) : scaled, count);
  });
}

HEADRACE_INLINE Floats times_sigmoid(Floats x, Floats of) { return x / (splat(1) + exp(splat(0) - of)); }

// The normal distribution's tail by Abramowitz and Stegun 7.1.26, which is within 1.5e-7 of erf.
HEADRACE_INLINE Floats gelu(Floats x) {
  const Floats t = splat(1) / fma(abs(x), splat(0.3275911f * 0.70710678f), splat(1));
  Floats series = fma(splat(1.061405429f), t, splat(-1.453152027f));
  series = fma(series, t, splat(1.421413741f));
  series = fma(series, t, splat(-0.284496736f));
  series = fma(series, t, splat(0.254829592f));
  const Floats tail = series * t * splat(0.5f) * exp(x * x * splat(-0.5f));
  return x * select(x < splat(0), tail, splat(1) - tail);
}

inline void activate(Activation kind, const float* x, int n, float* out) {
  const auto apply = [&](auto function) {
    for_each_vector(n, [&](int i, int count) { store_first(out + i, function(load_first(x + i, count)), count); });
  };
  switch (kind) {
    case Activation::silu:
      return apply([](Floats v) { return times_sigmoid(v, v); });
    case Activation::gelu:
      return apply([](Floats v) { return gelu(v); });
    case Activation::gelu_tanh:  // (1 + tanh(z)) / 2 is sigmoid(2z)
      return apply(
          [](Floats v) { return times_sigmoid(v, v * fma(v * v, splat(0.07135481627f), splat(1.595769122f))); });
    case Activation::sigmoid:
      return apply([](Floats v) { return times_sigmoid(splat(1), v); });
    case Activation::relu:
      return apply([](Floats v) { return max(splat(0), v); });
  }
}

inline void add(const float* a, const float* b, int n, float* out) {
  for_each_vector(
      n, [&](int i, int count) { store_first(out + i, load_first(a + i, count) + load_first(b + i, count), count); });
}

inline void mul(const float* a, const float* b, int n, float* out) {
  for_each_vector(
      n, [&](int i, int count) { store_first(out + i, load_first(a + i, count) * load_first(b + i, count), count); });
}

inline void scale(const float* x, float factor, int n, float* out) {
  for_each_vector(n, [&](int i, int count) { store_first(out + i, load_first(x + i, count) * splat(factor), count); });
}

// Dimension i pairs with dimension i + num_pairs.
inline void rotate_pairs(const float* x, const float* cos, const float* sin, int num_pairs, float* out) {
  for_each_vector(num_pairs, [&](int i, int count) {
    const Floats a = load_first(x + i, count), b = load_first(x + num_pairs + i, count);
    const Floats c = load_first(cos + i, count), s = load_first(sin + i, count);
    store_first(out + i, a * c - b * s, count);
    store_first(out + num_pairs + i, b * c + a * s, count);
  });
}

}  // namespace headrace::HEADRACE_ISA
