// Functions built from the vector layer alone, so that they round alike on every instruction set.
// Kernels use no standard-library templates: the linker could pick their wide copies for baseline code.
#pragma once

#include <cstring>

#include HEADRACE_SIMD_HEADER
#include "kernels/kernels.h"

namespace headrace::HEADRACE_ISA {

constexpr float kInfinity = __builtin_inff();
alignas(64) constexpr uint32_t kLaneIndices[kLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

HEADRACE_INLINE int smaller(int a, int b) { return a < b ? a : b; }
HEADRACE_INLINE Mask first_lanes(int count) { return to_floats(load_ints(kLaneIndices)) < splat(float(count)); }
HEADRACE_INLINE Floats abs(Floats x) { return as_floats(as_ints(x) & splat_int(0x7fffffff)); }
// Of two magnitudes. Compared as integers NaN is the largest, so it reaches a scale and is not lost in the rounding.
HEADRACE_INLINE Floats larger_magnitude(Floats a, Floats b) { return as_floats(max(as_ints(a), as_ints(b))); }

// To nearest, ties to even, for |x| < 2^22.
HEADRACE_INLINE Floats round(Floats x) { return x + splat(kMagic) - splat(kMagic); }
HEADRACE_INLINE Ints round_to_ints(Floats x) { return as_ints(x + splat(kMagic)) - splat_int(kMagicBits); }

// These touch only the first `count` values.
HEADRACE_INLINE Floats load_first(const float* from, int count, float fill = 0) {
  if (count >= kLanes) return load(from);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = i < count ? from[i] : fill;
  return load(lanes);
}
HEADRACE_INLINE void store_first(float* to, Floats x, int count) {
  if (count >= kLanes) return store(to, x);
  float lanes[kLanes];
  store(lanes, x);
  for (int i = 0; i < count; ++i) to[i] = lanes[i];
}

// Calls visit(offset, count) for each vector of n values; count is the constant 16 for all but a short last one.
template <class Visit>
HEADRACE_INLINE void for_each_vector(int n, Visit visit) {
  int i = 0;
  for (; i + kLanes <= n; i += kLanes) visit(i, kLanes);
  if (i < n) visit(i, n - i);
}

// Every lane of the result is all lanes of x, combined in one fixed tree.
template <class Combine>
HEADRACE_INLINE Floats reduce(Floats x, Combine combine) {
  x = combine(x, exchange<8>(x));
  x = combine(x, exchange<4>(x));
  x = combine(x, exchange<2>(x));
  return combine(x, exchange<1>(x));
}
// One step of `reduce` for two vectors at once: a's in the lanes whose index lacks the bit Distance, and b's in the
// rest.
template <int Distance, class Combine>
HEADRACE_INLINE Floats reduce_step(Floats a, Floats b, Combine combine) {
  const Mask is_second = splat(0) < to_floats(load_ints(kLaneIndices) & splat_int(Distance));
  return combine(select(is_second, b, a), exchange<Distance>(select(is_second, a, b)));
}
// The first two steps of `reduce` for four vectors, which leave four lanes of each, in order.
template <class Combine>
HEADRACE_INLINE Floats reduce_to_quarters(const Floats (&x)[4], Combine combine) {
  return reduce_step<4>(reduce_step<8>(x[0], x[2], combine), reduce_step<8>(x[1], x[3], combine), combine);
}
// Lanes 4 * i to 4 * i + 3 have what `reduce` gives for x[i].
template <class Combine>
HEADRACE_INLINE Floats reduce_four(const Floats (&x)[4], Combine combine) {
  Floats quarters = reduce_to_quarters(x, combine);
  quarters = combine(quarters, exchange<2>(quarters));
  return combine(quarters, exchange<1>(quarters));
}
HEADRACE_INLINE float sum_lanes(Floats x) {
  return first_lane(reduce(x, [](Floats a, Floats b) { return a + b; }));
}
HEADRACE_INLINE float max_lanes(Floats x) {
  return first_lane(reduce(x, [](Floats a, Floats b) { return max(a, b); }));
}

// Within two units in the last place. Zero below -60, which keeps slow subnormals out of later products; NaN stays NaN.
HEADRACE_INLINE Floats exp(Floats x) {
  const Mask vanishes = x < splat(-60.0f);
  x = min(splat(80.0f), max(splat(-60.0f), x));
  const Floats shifted = fma(x, splat(1.44269504f), splat(kMagic));
  const Floats power = shifted - splat(kMagic);
  const Floats r = fma(power, splat(2.12194440e-4f), fma(power, splat(-0.693359375f), x));
  Floats series = fma(splat(1.3948582e-3f), r, splat(8.3751288e-3f));
  series = fma(series, r, splat(4.1666218e-2f));
  series = fma(series, r, splat(1.6666415e-1f));
  series = fma(series, r, splat(0.5f));
  series = fma(series, r, splat(1.0f));
  series = fma(series, r, splat(1.0f));
  return select(vanishes, splat(0), series * as_floats((as_ints(shifted) + splat_int(127)) << 23));
}

// cap * tanh(x / cap)
HEADRACE_INLINE Floats capped(Floats x, float cap) {
  const Floats small = exp(abs(x) * splat(-2 / cap)), magnitude = (splat(1) - small) / (splat(1) + small) * splat(cap);
  return select(x < splat(0), splat(0) - magnitude, magnitude);
}

// Multiplies each lane's 32 values by the Hadamard matrix, whose square is 32 times the identity.
inline void rotate_lanewise(Floats (&values)[kGroupSize]) {
  for (int distance = 1; distance < kGroupSize; distance *= 2) {
    for (int i = 0; i < kGroupSize; ++i) {
      if (i & distance) continue;
      const Floats a = values[i], b = values[i + distance];
      values[i] = a + b;
      values[i + distance] = a - b;
    }
  }
}

}  // namespace headrace::HEADRACE_ISA
