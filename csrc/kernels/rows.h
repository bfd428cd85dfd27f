// Operations on one row.
#pragma once

#include "kernels/vector_math.h"

namespace headrace::HEADRACE_ISA {

// One stage of the Hadamard transform across lanes.
template <int Distance>
HEADRACE_INLINE Floats butterfly(Floats x) {
  const Ints negate = (load_ints(kLaneIndices) & splat_int(Distance)) << (31 - __builtin_ctz(Distance));
  return fma(x, as_floats(as_ints(splat(1)) ^ negate), exchange<Distance>(x));
}
HEADRACE_INLINE Floats rotate_across_lanes(Floats x) {
  return butterfly<8>(butterfly<4>(butterfly<2>(butterfly<1>(x))));
}

// Up to four groups, which share their reductions and their division: each has a quarter of the lanes. On Zen 5, four
// at a time are 1.2 to 1.7 times as fast as one.
template <int Count>
HEADRACE_INLINE void quantize_groups(const float* x, int n, bool rotated, ActivationGroup* out) {
  Floats low[Count], high[Count], magnitudes[4] = {}, sums[4] = {};
  HEADRACE_UNROLL for (int g = 0; g < Count; ++g) {
    const int i = g * kGroupSize;
    low[g] = load_first(x + i, n - i);
    high[g] = n - i > kLanes ? load_first(x + i + kLanes, n - i - kLanes) : splat(0);
    if (rotated) {
      const Floats a = rotate_across_lanes(low[g]), b = rotate_across_lanes(high[g]);
      low[g] = a + b;
      high[g] = a - b;
    }
    magnitudes[g] = larger_magnitude(abs(low[g]), abs(high[g]));
  }
  const Floats peaks = reduce_four(magnitudes, [](Floats a, Floats b) { return larger_magnitude(a, b); });
  const Floats scale = peaks * splat(rotated ? 1.0f / (127 * kGroupSize) : 1.0f / 127);
  float inverses[kLanes], scales[kLanes], offsets[kLanes];
  store(inverses, select(splat(1e-30f) < peaks, splat(127) / peaks, splat(0)));
  store(scales, scale);
  HEADRACE_UNROLL for (int g = 0; g < Count; ++g) {
    const Floats inverse = splat(inverses[4 * g]);
    const Ints low_levels = round_to_ints(low[g] * inverse), high_levels = round_to_ints(high[g] * inverse);
    store_bytes(out[g].values, low_levels, high_levels);
    // Both halves are summed at once, the second in the lanes' upper 16 bits.
    sums[g] = as_floats(splat_int(0) - low_levels - (high_levels << 16));
  }

  const auto add_ints = [](Floats p, Floats q) { return as_floats(as_ints(p) + as_ints(q)); };
  const Floats quarters = reduce_to_quarters(sums, add_ints);
  // A quarter's first lane now sums the values at 0, 1, 4, 5, ..., and its third lane those at 2, 3, 6, 7, ...
  const Ints both = as_ints(add_ints(quarters, exchange<1>(quarters)));
  const Ints first = both & splat_int(0xffff), second = (both + splat_int(0x8000)) >> 16;
  const Ints whole = (first + second) & splat_int(0xffff);
  const auto third_lanes = [](Ints v) { return as_ints(exchange<2>(as_floats(v))); };
  uint32_t pairs[3][kLanes];
  store(pairs[0], whole ^ (third_lanes(whole) << 16));
  store(pairs[1], first ^ (third_lanes(first) << 16));
  store(pairs[2], second ^ (third_lanes(second) << 16));
  const Ints total = ((whole + third_lanes(whole) + splat_int(0x8000)) & splat_int(0xffff)) - splat_int(0x8000);
  store(offsets, to_floats(total << 3) * scale);
  HEADRACE_UNROLL for (int g = 0; g < Count; ++g) {
    out[g].scale = scales[4 * g];
    out[g].offset = offsets[4 * g];
    for (int i = 0; i < 3; ++i) out[g].negated_sums[i] = pairs[i][4 * g];
  }
}

inline void quantize(const float* x, int n, Rounding rounding, ActivationGroup* out) {
  const bool rotated = rounding == Rounding::rotated;
  int i = 0;
  for (; i + 4 * kGroupSize <= n; i += 4 * kGroupSize)
    quantize_groups<4>(x + i, 4 * kGroupSize, rotated, out + i / kGroupSize);
  for (; i + 2 * kGroupSize <= n; i += 2 * kGroupSize)
    quantize_groups<2>(x + i, 2 * kGroupSize, rotated, out + i / kGroupSize);
  for (; i < n; i += kGroupSize) quantize_groups<1>(x + i, n - i, rotated, out + i / kGroupSize);
}

inline float sum(const float* x, int n) {
  Floats sums = splat(0);
  for_each_vector(n, [&](int i, int count) { sums = sums + load_first(x + i, count); });
  return sum_lanes(sums);
}

inline void norm(const float* x, int n, const float* weight, const float* bias, float eps, bool centered, float* out) {
  const float mean = centered ? sum(x, n) / float(n) : 0;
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

// For normal x > 0. What is not finite gives NaN.
HEADRACE_INLINE Floats log(Floats x) {
  // x = m * 2^power with m in [sqrt(1/2), sqrt(2)), and log(m) = 2 * atanh(z).
  const Ints biased = (as_ints(x) + splat_int(0x3f800000 - 0x3f3504f3)) >> 23;
  const Floats m = as_floats(as_ints(x) - ((biased - splat_int(127)) << 23)), z = (m - splat(1)) / (m + splat(1));
  Floats series = splat(2.0f / 9);
  for (int n = 7; n >= 1; n -= 2) series = fma(series, z * z, splat(2.0f / n));
  return fma(to_floats(biased) - splat(127), splat(0.69314718f), z * series) + (x - x);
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
    case Activation::tanh:
      return apply([](Floats v) { return capped(v, 1); });
    case Activation::quick_gelu:
      return apply([](Floats v) { return times_sigmoid(v, v * splat(1.702f)); });
    case Activation::log:
      return apply([](Floats v) { return log(max(splat(1e-30f), v)); });
    case Activation::signed_sqrt:  // of a few gates
      for (int i = 0; i < n; ++i) {
        const float magnitude = __builtin_fabsf(x[i]), root = __builtin_sqrtf(magnitude < 1e-6f ? 1e-6f : magnitude);
        out[i] = x[i] == 0 ? 0 : x[i] < 0 ? -root : root;
      }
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

inline void soft_cap(const float* x, float cap, int n, float* out) {
  for_each_vector(n, [&](int i, int count) { store_first(out + i, capped(load_first(x + i, count), cap), count); });
}

inline void clamped_gate(const float* gate, const float* up, Clamp clamp, int n, float* out) {
  for_each_vector(n, [&](int i, int count) {
    const Floats g = min(splat(clamp.limit), load_first(gate + i, count));
    const Floats u = max(splat(-clamp.limit), min(splat(clamp.limit), load_first(up + i, count)));
    store_first(out + i, times_sigmoid(g, g * splat(clamp.alpha)) * (u + splat(1)), count);
  });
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
