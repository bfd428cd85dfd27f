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

inline void quantize(const float* x, int n, Rounding rounding, ActivationGroup* out) {
  const bool rotated = rounding == Rounding::rotated;
  for (int i = 0; i < n; i += kGroupSize, ++out) {
    Floats low = load_first(x + i, n - i),
           high = n - i > kLanes ? load_first(x + i + kLanes, n - i - kLanes) : splat(0);
    if (rotated) {
      const Floats a = rotate_across_lanes(low), b = rotate_across_lanes(high);
      low = a + b;
      high = a - b;
    }
    const float peak = first_lane(reduce(larger_magnitude(abs(low), abs(high)), larger_magnitude));
    const Floats inverse = splat(peak > 1e-30f ? 127.0f / peak : 0.0f);
    const Ints low_levels = round_to_ints(low * inverse), high_levels = round_to_ints(high * inverse);
    store_bytes(out->values, low_levels, high_levels);
    out->scale = peak * (rotated ? 1.0f / (127 * kGroupSize) : 1.0f / 127);

    // Both halves are summed at once, the second in the lanes' upper 16 bits.
    const auto add_ints = [](Floats p, Floats q) { return as_floats(as_ints(p) + as_ints(q)); };
    Floats sums = as_floats(splat_int(0) - low_levels - (high_levels << 16));
    sums = add_ints(sums, exchange<8>(sums));
    sums = add_ints(sums, exchange<4>(sums));
    sums = add_ints(sums, exchange<1>(sums));
    const auto even = __builtin_bit_cast(int32_t, first_lane(sums));
    const auto odd = __builtin_bit_cast(int32_t, first_lane(exchange<2>(sums)));
    const int first[2] = {int16_t(even), int16_t(odd)}, second[2] = {(even - first[0]) >> 16, (odd - first[1]) >> 16};
    const auto pair = [](uint32_t a, uint32_t b) { return (a & 0xffff) | b << 16; };
    out->negated_sums[0] = pair(first[0] + second[0], first[1] + second[1]);
    out->negated_sums[1] = pair(first[0], first[1]);
    out->negated_sums[2] = pair(second[0], second[1]);
    out->offset = float(8 * (first[0] + first[1] + second[0] + second[1])) * out->scale;
  }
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
