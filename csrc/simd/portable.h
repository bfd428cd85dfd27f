// The vector layer in plain C++. It defines what every other instruction set must compute, bit for bit.
#pragma once

#include <cstdint>
#include <cstring>

#include "simd/common.h"

// Unrolled, these kernels take minutes to compile.
#undef HEADRACE_UNROLL
#define HEADRACE_UNROLL

namespace headrace::portable {

// The largest tiles, in vectors of accumulators, that the registers hold.
constexpr int kFloatTileVectors = 2;
constexpr int kIntegerTileVectors = 2;
// Integer products of more rows than this are swept.
constexpr int kIntegerTileRows = 1;
// Whether the registers hold 32 vectors, in which case the products use wider shapes than those tiles.
constexpr bool kHasManyRegisters = false;

struct Floats {
  float lane[kLanes];
};
struct Ints {
  uint32_t lane[kLanes];
};
using Mask = uint32_t;  // bit i is lane i

template <class Result, class Function>
inline Result lanewise(Function function) {
  Result result;
  for (int i = 0; i < kLanes; ++i) result.lane[i] = function(i);
  return result;
}

template <class Predicate>
inline Mask lanes_where(Predicate predicate) {
  Mask mask = 0;
  for (int i = 0; i < kLanes; ++i) mask |= Mask{predicate(i)} << i;
  return mask;
}

inline Floats as_floats(Ints a) { return __builtin_bit_cast(Floats, a); }
inline Ints as_ints(Floats a) { return __builtin_bit_cast(Ints, a); }

inline Floats splat(float value) {
  return lanewise<Floats>([&](int) { return value; });
}
inline Floats load(const float* from) {
  return lanewise<Floats>([&](int i) { return from[i]; });
}
inline Floats load(const Half* from) {
  return lanewise<Floats>([&](int i) { return widen(from[i]); });
}
inline Floats load(const BrainFloat* from) {
  return as_floats(lanewise<Ints>([&](int i) { return uint32_t{from[i].bits} << 16; }));
}
inline Floats load(const Float8* from) {
  return lanewise<Floats>(
      [&](int i) { return widen({uint16_t((from[i].bits & 0x80) << 8 | (from[i].bits & 0x7f) << 7)}); });
}
inline Floats load(const int8_t* from) {
  return lanewise<Floats>([&](int i) { return static_cast<float>(from[i]); });
}
inline void store(float* to, Floats a) { std::memcpy(to, &a, sizeof a); }
inline void store(Half* to, Floats a) {
  for (int i = 0; i < kLanes; ++i) to[i] = narrow(a.lane[i]);
}

inline Floats operator+(Floats a, Floats b) {
  return lanewise<Floats>([&](int i) { return a.lane[i] + b.lane[i]; });
}
inline Floats operator-(Floats a, Floats b) {
  return lanewise<Floats>([&](int i) { return a.lane[i] - b.lane[i]; });
}
inline Floats operator*(Floats a, Floats b) {
  return lanewise<Floats>([&](int i) { return a.lane[i] * b.lane[i]; });
}
inline Floats operator/(Floats a, Floats b) {
  return lanewise<Floats>([&](int i) { return a.lane[i] / b.lane[i]; });
}
inline Floats fma(Floats a, Floats b, Floats c) {
  return lanewise<Floats>([&](int i) { return __builtin_fmaf(a.lane[i], b.lane[i], c.lane[i]); });
}
// `b` when either is NaN, as x86 has it.
inline Floats max(Floats a, Floats b) {
  return lanewise<Floats>([&](int i) { return a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i]; });
}
inline Floats min(Floats a, Floats b) {
  return lanewise<Floats>([&](int i) { return a.lane[i] < b.lane[i] ? a.lane[i] : b.lane[i]; });
}
inline Mask operator<(Floats a, Floats b) {
  return lanes_where([&](int i) { return a.lane[i] < b.lane[i]; });
}
inline Mask operator<=(Floats a, Floats b) {
  return lanes_where([&](int i) { return a.lane[i] <= b.lane[i]; });
}
inline uint32_t bits_of(Mask mask) { return mask; }
inline Floats select(Mask mask, Floats yes, Floats no) {
  return lanewise<Floats>([&](int i) { return mask >> i & 1 ? yes.lane[i] : no.lane[i]; });
}
// Lane i takes lane i ^ Distance.
template <int Distance>
inline Floats exchange(Floats a) {
  return lanewise<Floats>([&](int i) { return a.lane[i ^ Distance]; });
}
inline float first_lane(Floats a) { return a.lane[0]; }

inline Ints splat_int(uint32_t value) {
  return lanewise<Ints>([&](int) { return value; });
}
inline Ints load_ints(const void* from) {
  Ints a;
  std::memcpy(&a, from, sizeof a);
  return a;
}
inline void store(void* to, Ints a) { std::memcpy(to, &a, sizeof a); }
// Each lane must lie in [-128, 127].
inline void store_bytes(int8_t* to, Ints low, Ints high) {
  for (int i = 0; i < kLanes; ++i) {
    to[i] = static_cast<int8_t>(low.lane[i]);
    to[kLanes + i] = static_cast<int8_t>(high.lane[i]);
  }
}
inline Floats to_floats(Ints a) {
  return lanewise<Floats>([&](int i) { return static_cast<float>(static_cast<int32_t>(a.lane[i])); });
}

inline Ints operator+(Ints a, Ints b) {
  return lanewise<Ints>([&](int i) { return a.lane[i] + b.lane[i]; });
}
inline Ints operator-(Ints a, Ints b) {
  return lanewise<Ints>([&](int i) { return a.lane[i] - b.lane[i]; });
}
inline Ints operator*(Ints a, Ints b) {
  return lanewise<Ints>([&](int i) { return a.lane[i] * b.lane[i]; });
}
inline Ints operator&(Ints a, Ints b) {
  return lanewise<Ints>([&](int i) { return a.lane[i] & b.lane[i]; });
}
inline Ints operator^(Ints a, Ints b) {
  return lanewise<Ints>([&](int i) { return a.lane[i] ^ b.lane[i]; });
}
inline Ints operator<<(Ints a, int count) {
  return lanewise<Ints>([&](int i) { return a.lane[i] << count; });
}
inline Ints operator>>(Ints a, int count) {
  return lanewise<Ints>([&](int i) { return a.lane[i] >> count; });
}
// Unsigned.
inline Ints max(Ints a, Ints b) {
  return lanewise<Ints>([&](int i) { return a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i]; });
}

// An unsigned byte for each lane.
inline Ints widen_bytes(const uint8_t* from) {
  return lanewise<Ints>([&](int i) { return from[i]; });
}
// Each byte of `indices`, which is under 16, becomes that byte of `table`, which holds the same 16 bytes four times.
inline Ints look_up_bytes(Ints table, Ints indices) {
  uint8_t entries[sizeof(Ints)], bytes[sizeof(Ints)];
  store(entries, table);
  store(bytes, indices);
  for (uint8_t& byte : bytes) byte = entries[byte];
  return load_ints(bytes);
}
// Each 16-bit half of `indices`, which is under Size, becomes that entry of `table`. Size is 64 times a power of two.
template <int Size>
inline Ints look_up_words(const uint16_t* table, Ints indices) {
  return lanewise<Ints>(
      [&](int i) { return table[indices.lane[i] & 0xffff] | uint32_t{table[indices.lane[i] >> 16]} << 16; });
}

inline Ints dot_bytes(Ints sums, Ints weights, Ints inputs) {
  return lanewise<Ints>([&](int i) {
    int32_t dot = 0;
    for (int shift = 0; shift < 32; shift += 8) {
      dot += static_cast<int8_t>(weights.lane[i] >> shift) * static_cast<int8_t>(inputs.lane[i] >> shift);
    }
    return sums.lane[i] + static_cast<uint32_t>(dot);
  });
}

// Sums (level - middle) * input over a group, or at 6 bits over half of one. A lane of `levels` or `inputs` is four
// bytes, and 8-bit levels come with their middle taken off. Levels pass through `operand` once, however many rows then
// `add` them. `sums` is opaque between begin and end; at 4 bits it may begin as zero, which leaves the middle in.
template <int Bits>
struct Dot {
  static Ints begin(uint32_t negated_sums) {
    return splat_int(Bits == 8 ? 0 : (int16_t(negated_sums) + int16_t(negated_sums >> 16)) * (1 << (Bits - 1)));
  }
  static Ints operand(Ints levels) { return levels; }
  static Ints add(Ints sums, Ints levels, Ints inputs) { return dot_bytes(sums, levels, inputs); }
  static Ints end(Ints sums) { return sums; }
};

}  // namespace headrace::portable
