#include "weights/gguf_blocks.h"

#include <algorithm>
#include <cstring>

#include "runtime/checks.h"
#include "weights/records.h"

namespace headrace {
namespace {

// Where one block's parts go in a record.
struct BlockTarget {
  uint8_t *scales, *block_scale, *minima, *block_minimum, *levels;
};

using Bytes = uint8_t __attribute__((vector_size(16)));

// The field of `width` bits from `bit` on, of 16 bytes.
Bytes field(const uint8_t* from, int bit, int width) {
  Bytes bytes;
  std::memcpy(&bytes, from, sizeof bytes);
  const uint8_t mask = (1 << width) - 1;
  return bytes >> bit & mask;
}
// Bit i of two bytes in byte i.
Bytes spread_bits(const uint8_t* from) {
  constexpr Bytes kBits = {1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128};
  const uint64_t copies[2] = {from[0] * 0x0101010101010101ull, from[1] * 0x0101010101010101ull};
  return Bytes((__builtin_bit_cast(Bytes, copies) & kBits) != 0) & 1;
}
void put(uint8_t* levels, int run, Bytes bytes) { std::memcpy(levels + run * sizeof bytes, &bytes, sizeof bytes); }
void copy_half(uint8_t* to, const uint8_t* from) { std::memcpy(to, from, sizeof(Half)); }

// Q4_0, Q4_1, Q5_0 and Q5_1: the scale, perhaps a minimum, perhaps the fifth bits, and nibbles.
template <int Bits, bool HasMinimum>
void unpack_nibbles(const uint8_t* block, BlockTarget to) {
  copy_half(to.scales, block);
  if (HasMinimum) copy_half(to.minima, block + 2);
  const uint8_t *fifth_bits = block + (HasMinimum ? 4 : 2), *nibbles = fifth_bits + (Bits == 5 ? 4 : 0);
  for (int run = 0; run < 2; ++run) {
    put(to.levels, run, field(nibbles, 4 * run, 4) | (Bits == 5 ? spread_bits(fifth_bits + 2 * run) << 4 : Bytes{}));
  }
}

void unpack_q8_0(const uint8_t* block, BlockTarget to) {
  copy_half(to.scales, block);
  for (int run = 0; run < 2; ++run) put(to.levels, run, field(block + 2 + 16 * run, 0, 8) ^ 0x80);
}

// Q4_K and Q5_K: two float16, eight 6-bit scales and minima, perhaps the fifth bits, and nibbles.
template <int Bits>
void unpack_k(const uint8_t* block, BlockTarget to) {
  copy_half(to.block_scale, block);
  copy_half(to.block_minimum, block + 2);
  const uint8_t *packed = block + 4, *fifth_bits = block + 16, *nibbles = fifth_bits + (Bits == 5 ? 32 : 0);
  for (int i = 0; i < 4; ++i) {
    to.scales[i] = packed[i] & 63;
    to.scales[4 + i] = (packed[8 + i] & 15) | (packed[i] >> 6 << 4);
    to.minima[i] = -(packed[4 + i] & 63);
    to.minima[4 + i] = -(packed[8 + i] >> 4 | packed[4 + i] >> 6 << 4);
  }
  HEADRACE_UNROLL for (int run = 0; run < 16; ++run) {
    const int group = run / 2, half = run % 2 * 16;
    const Bytes high = Bits == 5 ? field(fifth_bits + half, group, 1) << 4 : Bytes{};
    put(to.levels, run, field(nibbles + group / 2 * 32 + half, group % 2 * 4, 4) | high);
  }
}

// Run `run` of 256 values that lie four to a byte.
Bytes two_bits(const uint8_t* from, int run) { return field(from + run / 8 * 32 + run % 2 * 16, run / 2 % 4 * 2, 2); }

void unpack_q6_k(const uint8_t* block, BlockTarget to) {
  std::memcpy(to.scales, block + 192, 16);
  copy_half(to.block_scale, block + 208);
  HEADRACE_UNROLL for (int run = 0; run < 16; ++run) {
    put(to.levels, run,
        field(block + run / 8 * 64 + run % 4 * 16, run / 4 % 2 * 4, 4) | two_bits(block + 128, run) << 4);
  }
}

void unpack_q3_k(const uint8_t* block, BlockTarget to) {
  const uint8_t* packed = block + 96;
  copy_half(to.block_scale, block + 108);
  HEADRACE_UNROLL for (int run = 0; run < 16; ++run) {
    to.scales[run] = ((packed[run % 8] >> (run / 8 * 4) & 15) | (packed[8 + run % 4] >> (run / 4 * 2) & 3) << 4) - 32;
    put(to.levels, run, (two_bits(block + 32, run) | field(block + run % 2 * 16, run / 2, 1) << 2) + 4);
  }
}

void unpack_q2_k(const uint8_t* block, BlockTarget to) {
  put(to.scales, 0, field(block, 0, 4));
  put(to.minima, 0, -field(block, 4, 4));
  copy_half(to.block_scale, block + 80);
  copy_half(to.block_minimum, block + 82);
  HEADRACE_UNROLL for (int run = 0; run < 16; ++run) put(to.levels, run, two_bits(block + 16, run));
}

// Nibbles that index a table of 8-bit values.
void look_up_group(const uint8_t* nibbles, uint8_t* levels) {
  constexpr int kValues[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
  for (int i = 0; i < 16; ++i) {
    levels[i] = 128 + kValues[nibbles[i] & 15];
    levels[16 + i] = 128 + kValues[nibbles[i] >> 4];
  }
}

void unpack_iq4_nl(const uint8_t* block, BlockTarget to) {
  copy_half(to.scales, block);
  look_up_group(block + 2, to.levels);
}

void unpack_iq4_xs(const uint8_t* block, BlockTarget to) {
  copy_half(to.block_scale, block);
  for (int i = 0; i < 8; ++i) {
    to.scales[i] = ((block[4 + i / 2] >> (i % 2 * 4) & 15) | (block[2 + i / 4] >> (i % 4 * 2) & 3) << 4) - 32;
    look_up_group(block + 8 + 16 * i, to.levels + kGroupSize * i);
  }
}

template <int NumValues, int NumBytes, Format kFormat, void (*Unpack)(const uint8_t*, BlockTarget)>
constexpr BlockType block_type(std::string_view name) {
  const auto to_record = [](const uint8_t* row, int num_inputs, uint8_t* record) {
    constexpr Planes kEach = planes_of(kFormat, NumValues);
    constexpr size_t kScaleBytes = kEach.block_scales, kBlockScaleBytes = kEach.offsets - kEach.block_scales;
    const Planes planes = planes_of(kFormat, num_inputs);
    for (int i = 0; i < num_inputs / NumValues; ++i, row += NumBytes) {
      Unpack(row, {record + i * kScaleBytes, record + planes.block_scales + i * kBlockScaleBytes,
                   record + planes.offsets + i * kScaleBytes, record + planes.block_minima + i * kBlockScaleBytes,
                   record + planes.end + i * NumValues});
    }
  };
  return {name, NumValues, NumBytes, kFormat, to_record};
}

using enum Number;
constexpr Offsets kMinima = Offsets::minima;
constexpr BlockType kTypes[] = {
    block_type<32, 18, Format{int4}, unpack_nibbles<4, false>>("Q4_0"),
    block_type<32, 20, Format{int4, float16, 32, kMinima}, unpack_nibbles<4, true>>("Q4_1"),
    block_type<32, 22, Format{int5}, unpack_nibbles<5, false>>("Q5_0"),
    block_type<32, 24, Format{int5, float16, 32, kMinima}, unpack_nibbles<5, true>>("Q5_1"),
    block_type<32, 34, Format{int8}, unpack_q8_0>("Q8_0"),
    block_type<256, 84, Format{int4, int8, 16, kMinima}, unpack_q2_k>("Q2_K"),
    block_type<256, 110, Format{int4, int8, 16}, unpack_q3_k>("Q3_K"),
    block_type<256, 144, Format{int4, int8, 32, kMinima}, unpack_k<4>>("Q4_K"),
    block_type<256, 176, Format{int5, int8, 32, kMinima}, unpack_k<5>>("Q5_K"),
    block_type<256, 210, Format{int6, int8, 16}, unpack_q6_k>("Q6_K"),
    block_type<32, 18, Format{int8}, unpack_iq4_nl>("IQ4_NL"),
    block_type<256, 136, Format{int8, int8, 32}, unpack_iq4_xs>("IQ4_XS"),
};

}  // namespace

void BlockType::to_records(const uint8_t* rows, size_t num_rows, int num_inputs, uint8_t* records) const {
  const size_t stride = record_bytes(format, num_inputs);
  for (size_t i = 0; i < num_rows; ++i) to_record(rows + i * row_bytes(num_inputs), num_inputs, records + i * stride);
}

const BlockType& block_type_named(std::string_view name, int num_inputs) {
  const auto* found = std::ranges::find(kTypes, name, &BlockType::name);
  require(found != std::end(kTypes), "a GGUF block type that it knows", name);
  require(checked_size(num_inputs) % found->num_values == 0, "inputs that make whole blocks", num_inputs);
  return *found;
}

}  // namespace headrace
