// The vector layer on NEON with dot products: a vector is four registers. portable.h defines each operation.
#pragma once

#include <arm_neon.h>

#include "simd/common.h"

namespace headrace::neon {

constexpr int kFloatTileVectors = 6;
constexpr int kIntegerTileVectors = 4;
constexpr int kIntegerTileRows = 4;
constexpr bool kHasManyRegisters = false;

struct Floats {
  float32x4_t part[4];
};
struct Ints {
  uint32x4_t part[4];
};
struct Mask {
  uint32x4_t part[4];
};

// The four values of `expression` for i from 0 to 3.
#define HEADRACE_PARTS(expression)                                                                     \
  const auto part = [&]([[maybe_unused]] int i) __attribute__((always_inline)) { return expression; }; \
  return {                                                                                             \
    {                                                                                                  \
      part(0), part(1), part(2), part(3)                                                               \
    }                                                                                                  \
  }
#define HEADRACE_BINARY(Result, name, Operand, instruction) \
  HEADRACE_INLINE Result name(Operand a, Operand b) { HEADRACE_PARTS(instruction(a.part[i], b.part[i])); }
HEADRACE_BINARY(Floats, operator+, Floats, vaddq_f32)
HEADRACE_BINARY(Floats, operator-, Floats, vsubq_f32)
HEADRACE_BINARY(Floats, operator*, Floats, vmulq_f32)
HEADRACE_BINARY(Floats, operator/, Floats, vdivq_f32)
HEADRACE_BINARY(Mask, operator<, Floats, vcltq_f32)
HEADRACE_BINARY(Mask, operator<=, Floats, vcleq_f32)
HEADRACE_BINARY(Ints, operator+, Ints, vaddq_u32)
HEADRACE_BINARY(Ints, operator-, Ints, vsubq_u32)
HEADRACE_BINARY(Ints, operator*, Ints, vmulq_u32)
HEADRACE_BINARY(Ints, operator&, Ints, vandq_u32)
HEADRACE_BINARY(Ints, operator^, Ints, veorq_u32)
HEADRACE_BINARY(Ints, max, Ints, vmaxq_u32)
#undef HEADRACE_BINARY

HEADRACE_INLINE Floats as_floats(Ints a) { HEADRACE_PARTS(vreinterpretq_f32_u32(a.part[i])); }
HEADRACE_INLINE Ints as_ints(Floats a) { HEADRACE_PARTS(vreinterpretq_u32_f32(a.part[i])); }
HEADRACE_INLINE Floats to_floats(Ints a) { HEADRACE_PARTS(vcvtq_f32_s32(vreinterpretq_s32_u32(a.part[i]))); }
HEADRACE_INLINE Ints operator<<(Ints a, int n) { HEADRACE_PARTS(a.part[i] << n); }
HEADRACE_INLINE Ints operator>>(Ints a, int n) { HEADRACE_PARTS(a.part[i] >> n); }
HEADRACE_INLINE Floats splat(float value) { HEADRACE_PARTS(vdupq_n_f32(value)); }
HEADRACE_INLINE Ints splat_int(uint32_t value) { HEADRACE_PARTS(vdupq_n_u32(value)); }

HEADRACE_INLINE uint16x4_t load_64(const void* from, int index) {
  return vreinterpret_u16_u8(vld1_u8(static_cast<const uint8_t*>(from) + 8 * index));
}
// Signed bytes [4 * index, 4 * index + 4).
HEADRACE_INLINE int16x4_t load_bytes(const void* from, int index) {
  const int16x8_t eight = vmovl_s8(vreinterpret_s8_u16(load_64(from, index / 2)));
  return index % 2 ? vget_high_s16(eight) : vget_low_s16(eight);
}
HEADRACE_INLINE Floats load(const float* from) { HEADRACE_PARTS(vld1q_f32(from + 4 * i)); }
HEADRACE_INLINE Floats load(const Half* from) { HEADRACE_PARTS(vcvt_f32_f16(vreinterpret_f16_u16(load_64(from, i)))); }
HEADRACE_INLINE Floats load(const BrainFloat* from) {
  HEADRACE_PARTS(vreinterpretq_f32_u32(vshll_n_u16(load_64(from, i), 16)));
}
HEADRACE_INLINE Floats load(const Float8* from) {
  HEADRACE_PARTS(vcvt_f32_f16(vreinterpret_f16_s16(vbic_s16(vshl_n_s16(load_bytes(from, i), 7), vdup_n_s16(0x4000)))));
}
HEADRACE_INLINE Floats load(const int8_t* from) { HEADRACE_PARTS(vcvtq_f32_s32(vmovl_s16(load_bytes(from, i)))); }
HEADRACE_INLINE Ints load_ints(const void* from) {
  HEADRACE_PARTS(vreinterpretq_u32_u8(vld1q_u8(static_cast<const uint8_t*>(from) + 16 * i)));
}

HEADRACE_INLINE void store(void* to, Ints a) {
  HEADRACE_UNROLL for (int i = 0; i < 4; ++i)
      vst1q_u8(static_cast<uint8_t*>(to) + 16 * i, vreinterpretq_u8_u32(a.part[i]));
}
HEADRACE_INLINE void store(float* to, Floats a) { store(to, as_ints(a)); }
HEADRACE_INLINE void store(Half* to, Floats a) {
  HEADRACE_UNROLL for (int i = 0; i < 4; ++i) {
    vst1_u8(reinterpret_cast<uint8_t*>(to + 4 * i), vreinterpret_u8_f16(vcvt_f16_f32(a.part[i])));
  }
}
HEADRACE_INLINE int8x16_t lowest_bytes(Ints a) {
  const auto halves = [&](int i) { return vcombine_u16(vmovn_u32(a.part[i]), vmovn_u32(a.part[i + 1])); };
  return vreinterpretq_s8_u8(vcombine_u8(vmovn_u16(halves(0)), vmovn_u16(halves(2))));
}
HEADRACE_INLINE void store_bytes(int8_t* to, Ints low, Ints high) {
  vst1q_s8(to, lowest_bytes(low));
  vst1q_s8(to + kLanes, lowest_bytes(high));
}

HEADRACE_INLINE Floats fma(Floats a, Floats b, Floats c) { HEADRACE_PARTS(vfmaq_f32(c.part[i], a.part[i], b.part[i])); }
HEADRACE_INLINE Floats select(Mask mask, Floats yes, Floats no) {
  HEADRACE_PARTS(vbslq_f32(mask.part[i], yes.part[i], no.part[i]));
}
// NEON's own treat NaN and -0 differently.
HEADRACE_INLINE Floats max(Floats a, Floats b) { return select(b < a, a, b); }
HEADRACE_INLINE Floats min(Floats a, Floats b) { return select(a < b, a, b); }
HEADRACE_INLINE uint32_t bits_of(Mask mask) {
  const auto bits = [&](int i) { return mask.part[i] & uint32x4_t{1, 2, 4, 8} << 4 * i; };
  return vaddvq_u32(bits(0) | bits(1) | bits(2) | bits(3));
}
template <int Distance>
HEADRACE_INLINE Floats exchange(Floats a) {
  HEADRACE_PARTS(Distance >= 4   ? a.part[i ^ Distance / 4]
                 : Distance == 2 ? vextq_f32(a.part[i], a.part[i], 2)
                                 : vrev64q_f32(a.part[i]));
}
HEADRACE_INLINE float first_lane(Floats a) { return vgetq_lane_f32(a.part[0], 0); }

HEADRACE_INLINE Ints widen_bytes(const uint8_t* from) {
  HEADRACE_PARTS(vreinterpretq_u32_s32(vmovl_s16(load_bytes(from, i))) & 0xff);
}
HEADRACE_INLINE Ints look_up_bytes(Ints table, Ints indices) {
  HEADRACE_PARTS(
      vreinterpretq_u32_u8(vqtbl1q_u8(vreinterpretq_u8_u32(table.part[0]), vreinterpretq_u8_u32(indices.part[i]))));
}
template <int Size>
HEADRACE_INLINE Ints look_up_words(const uint16_t* table, Ints indices) {
  uint16_t words[2 * kLanes];
  store(words, indices);
  for (uint16_t& word : words) word = table[word];
  return load_ints(words);
}

// Levels of up to 6 bits are signed bytes as they are.
template <int Bits>
struct Dot {
  static HEADRACE_INLINE Ints begin(uint32_t negated_sums) {
    return splat_int(Bits == 8 ? 0 : (int16_t(negated_sums) + int16_t(negated_sums >> 16)) * (1 << (Bits - 1)));
  }
  static HEADRACE_INLINE Ints operand(Ints levels) { return levels; }
  static HEADRACE_INLINE Ints add(Ints sums, Ints levels, Ints inputs) {
    HEADRACE_PARTS(
        vreinterpretq_u32_s32(vdotq_s32(vreinterpretq_s32_u32(sums.part[i]), vreinterpretq_s8_u32(levels.part[i]),
                                        vreinterpretq_s8_u32(inputs.part[i]))));
  }
  static HEADRACE_INLINE Ints end(Ints sums) { return sums; }
};

#undef HEADRACE_PARTS

}  // namespace headrace::neon
