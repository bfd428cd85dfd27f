// Writes a token's key and value into a cache block, and reads blocks back.
#pragma once

#include "kernels/widen.h"

namespace headrace::HEADRACE_ISA {

// To nearest, ties to even, for |x| <= 448.
HEADRACE_INLINE Ints to_float8_bits(Floats x) {
  // Adding a power of two 2^20 times larger leaves three bits of the mantissa, or fewer below 2^-6.
  const Floats shifter = as_floats(as_ints(max(abs(x), splat(0x1p-6f))) & splat_int(0x7f800000)) * splat(0x1p20f);
  const Floats rounded = abs(x) + shifter - shifter;
  const Floats normal = to_floats((as_ints(rounded) >> 20) - splat_int((127 - 7) << 3));
  const Ints magnitude = round_to_ints(select(rounded < splat(0x1p-6f), rounded * splat(0x1p9f), normal));
  return magnitude ^ ((as_ints(x) >> 24) & splat_int(0x80));
}

// Stores the vector that begins with value i at place(i), its values Step apart. An 8-bit number's scale goes to
// *scale.
template <int Step, class Place>
inline void store_rounded(CacheFormat format, const float* x, int n, uint8_t* to, float* scale, Place place) {
  const auto put = [&]<class T>(T* values, auto round_vector) {
    for_each_vector(n, [&](int first, int count) {
      T rounded[kLanes], *start = values + place(first);
      if (Step == 1 && count == kLanes) return round_vector(start, load(x + first));
      round_vector(rounded, load_first(x + first, count));
      for (int i = 0; i < count; ++i) start[i * Step] = rounded[i];
    });
  };
  const auto plainly = [](auto* rounded, Floats v) { store(rounded, v); };
  if (format.number == Number::float32) return put(reinterpret_cast<float*>(to), plainly);
  if (format.number == Number::float16) return put(reinterpret_cast<Half*>(to), plainly);

  Floats peaks = splat(0);
  for_each_vector(n, [&](int i, int count) { peaks = larger_magnitude(peaks, abs(load_first(x + i, count))); });
  const float peak = first_lane(reduce(peaks, larger_magnitude)), top = format.number == Number::int8 ? 127 : 448;
  *scale = format.scale > 0 && peak < kInfinity ? format.scale : peak / top;
  const Floats inverse = splat(*scale > 1e-30f ? 1 / *scale : 0);
  put(to, [&](uint8_t* rounded, Floats v) {
    const Floats scaled = min(max(v * inverse, splat(-top)), splat(top));
    uint32_t lanes[kLanes];
    store(lanes, format.number == Number::int8 ? round_to_ints(scaled) : to_float8_bits(scaled));
    for (int i = 0; i < kLanes; ++i) rounded[i] = uint8_t(lanes[i]);
  });
}

inline void store_key_value(HeadShape head, const float* key, const float* value, uint8_t* block, int slot) {
  const HeadLayout layout = layout_of(head);
  store_rounded<kBlockTokens>(head.keys, key, head.head_dim, block,
                              reinterpret_cast<float*>(block + layout.key_scales) + slot,
                              [&](unsigned dim) { return dim * kBlockTokens + slot; });
  store_rounded<1>(head.values, value, head.head_dim, block + layout.values,
                   reinterpret_cast<float*>(block + layout.value_scales) + slot,
                   [&](unsigned dim) { return (dim / kLanes * kBlockTokens + slot) * kLanes; });
}

// `count` vectors as float32. Those of 8 bits are multiplied by scale(index).
template <class Scale>
HEADRACE_INLINE void widen_cached(Number number, const uint8_t* from, int count, float* out, Scale scale) {
  if (number == Number::float32) return widen_vectors<float>(from, count, out);
  if (number == Number::float16) return widen_vectors<Half>(from, count, out);
  for (int i = 0; i < count; ++i) {
    store(out + i * kLanes, number == Number::int8 ? load_vector<int8_t>(from, i) * scale(i)
                                                   : load_vector<Float8>(from, i) * (scale(i) * splat(kFloat8Factor)));
  }
}

// As [dim][16 tokens].
inline void widen_keys(HeadShape head, const uint8_t* block, float* out) {
  const uint8_t* scales = block + layout_of(head).key_scales;
  widen_cached(head.keys.number, block, head.head_dim, out, [&](int) { return load_vector<float>(scales, 0); });
}

// Dimensions [16 * panel, 16 * panel + 16), as [16 tokens][16].
inline void widen_values(HeadShape head, const uint8_t* block, int panel, float* out) {
  const HeadLayout layout = layout_of(head);
  const auto* scales = reinterpret_cast<const float*>(block + layout.value_scales);
  widen_cached(head.values.number, block + layout.values + panel * vector_bytes(head.values.number, kBlockTokens),
               kBlockTokens, out, [&](int token) { return splat(scales[token]); });
}

}  // namespace headrace::HEADRACE_ISA
