// What all instruction sets share. A vector is 16 lanes everywhere, so sums across lanes have one order.
#pragma once

#include <cstdint>

#define HEADRACE_INLINE inline __attribute__((always_inline))
#define HEADRACE_UNROLL _Pragma("GCC unroll 16")

namespace headrace {

constexpr int kLanes = 16;

struct Half {
  uint16_t bits;
};
struct BrainFloat {
  uint16_t bits;
};
// E4M3. Its bits, moved into a float16, give its value divided by kFloat8Factor, and that is what a load returns.
struct Float8 {
  uint8_t bits;
};
constexpr float kFloat8Factor = 256;

// For |n| < 2^22, the float kMagic + n has the bits kMagicBits + n: adding it rounds, and converts in both directions.
constexpr float kMagic = 12582912.0f;
constexpr uint32_t kMagicBits = 0x4b400000;

static inline float widen(Half half) {
  const uint32_t magnitude = half.bits & 0x7fffu;
  const float value = magnitude >= 0x7c00  ? __builtin_bit_cast(float, magnitude << 13 | 0x7f800000)
                      : magnitude < 0x0400 ? static_cast<float>(magnitude) * 0x1p-24f
                                           : __builtin_bit_cast(float, (magnitude << 13) + (112u << 23));
  return half.bits >> 15 ? -value : value;
}

// To nearest, ties to even.
static inline Half narrow(float value) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, value), magnitude = bits & 0x7fffffff;
  uint32_t half;
  if (magnitude > 0x7f800000) {
    half = 0x7e00;
  } else if (magnitude >= 0x477ff000) {
    half = 0x7c00;
  } else if (magnitude < 0x38800000) {
    half = static_cast<uint32_t>(__builtin_rintf(__builtin_fabsf(value) * 0x1p24f));
  } else {
    half = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  }
  return {static_cast<uint16_t>(half | (bits >> 16 & 0x8000))};
}

}  // namespace headrace
