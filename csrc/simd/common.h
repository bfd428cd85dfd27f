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

}  // namespace headrace
