// Decodes a grid's panel into a table's, with float32 scales. The other kernels then read that copy from the cache.
#pragma once

#include "kernels/scaled.h"

namespace headrace::HEADRACE_ISA {

static constexpr Format decoded_format(Format grid) {
  return {Number::int8, Number::float32, grid.span, Offsets::none, false, Coding::table, grid.codebook};
}
constexpr size_t kDecodedBlockBytes = panel_bytes(decoded_format({.values = Number::int8, .span = 16}), kBlockSize);

// Moves the odd common factor of each span's levels into its scale, where a negative scale says that there is one.
// That is how the span would be held as plain integers, so its products round as those would. Few blocks have one.
__attribute__((noinline, cold)) inline void move_common_factors(const uint8_t* header, Format format, float* scales,
                                                                uint8_t* codes) {
  const int8_t* levels = format.codebook->levels;
  for (int i = 0; i < kBlockSize / format.span * kLanes; ++i) {
    if (int8_t(header[i]) >= 0) continue;
    const auto byte_at = [&](int index) -> uint8_t& {
      return codes[(i / kLanes * format.span / 8 + index / 4) * sizeof(Ints) + i % kLanes * 4 + index % 4];
    };
    int factor = 0;
    for (int index = 0; index < format.span; ++index) {
      for (int rest = levels[byte_at(index / 2) >> index % 2 * 4 & 7]; rest;) {
        const int remainder = factor % rest;
        factor = rest;
        rest = remainder;
      }
    }
    factor >>= __builtin_ctz(factor);
    scales[i] *= float(-factor);
    for (int index = 0; index < format.span; ++index) {
      const int shift = index % 2 * 4, place = byte_at(index / 2) >> shift & 7;
      for (int other = 0; other < 8; ++other) {
        if (levels[other] * factor == levels[place]) byte_at(index / 2) ^= (place ^ other) << shift;
      }
    }
  }
}

// The low bytes of a lane's four indices lie in the order 0, 2, 1, 3, so that a mask leaves two consecutive indices
// in the lane's halves. Each half of `high` holds the high bits of the indices that come to that half, in order.
// An entry's fields and the signs lie where these shifts want them: see weights/grid_blocks.h.
template <Coding Kind>
HEADRACE_INLINE void decode_group(const uint16_t* entries, const uint8_t* group, Ints& high, uint8_t* codes) {
  constexpr Grid kGrid = grid_of(Kind);
  const Ints signs = load_ints(group);
  const auto put = [&](int vector, Ints places) {
    store(codes + vector * sizeof(Ints), places ^ ((signs << (3 - vector)) & splat_int(0x88888888)));
  };
  HEADRACE_UNROLL for (int pair = 0; pair < kGroupSize / kGrid.entry_inputs / 2; ++pair) {
    Ints indices = (load_ints(group + (1 + pair / 2) * sizeof(Ints)) >> pair % 2 * 8) & splat_int(0x00ff00ff);
    if constexpr (kGrid.high_bits > 0) {
      indices = indices ^ ((high << 8) & splat_int((kGrid.num_entries() - 256) * 0x10001));
      high = high >> kGrid.high_bits;
    }
    const Ints two = look_up_words<kGrid.num_entries()>(entries, indices);
    if constexpr (kGrid.entry_inputs == 8) {
      put(2 * pair, (two & splat_int(0x3333)) ^ ((two << 14) & splat_int(0x33330000)));
      put(2 * pair + 1, ((two >> 16) & splat_int(0x3333)) ^ ((two >> 2) & splat_int(0x33330000)));
    } else {
      const Ints swapped = (two ^ (two >> 12)) & splat_int(0xf0f0);
      put(pair, two ^ swapped ^ (swapped << 12));
    }
  }
}

template <Coding Kind>
__attribute__((noinline)) void decode_blocks(const uint8_t* block, Format format, int num_blocks, float* scales,
                                             uint8_t* codes) {
  constexpr Grid kGrid = grid_of(Kind);
  constexpr int kGroups = kBlockSize / kGroupSize, kGroupVectors = kGrid.group_vectors(), kPrefetchBytes = 4096;
  constexpr int kHighGroups = kGrid.high_bits ? kGroups / kGrid.high_vectors() : kGroups;  // that share a vector
  const int num_spans = kBlockSize / format.span;
  const size_t header_bytes = block_header_bytes(format);
  const uint16_t* entries = format.codebook->entries;
  for (; num_blocks--; scales += num_spans * kLanes, codes += kGroups * 4 * sizeof(Ints)) {
    const uint8_t *header = block, *highs = header + header_bytes;
    block = highs + kGrid.high_vectors() * sizeof(Ints);
    for (const uint8_t* line = header; line < block; line += sizeof(Ints)) __builtin_prefetch(line + kPrefetchBytes);
    const Floats unit = load_vector<Half>(header + num_spans * kLanes, 0) * splat(kGrid.unit);
    Floats least = splat(0);
    for (int span = 0; span < num_spans; ++span) {
      const Floats odd = load_vector<int8_t>(header, span);
      least = min(least, odd);
      store(scales + span * kLanes, unit * odd);
    }
    for (int first = 0; first < kGroups; first += kHighGroups, highs += sizeof(Ints)) {
      Ints high = load_ints(highs);
#pragma GCC unroll 1
      for (int group = first; group < first + kHighGroups; ++group, block += kGroupVectors * sizeof(Ints)) {
        HEADRACE_UNROLL for (int line = 0; line < kGroupVectors; ++line) {
          __builtin_prefetch(block + kPrefetchBytes + line * sizeof(Ints));
        }
        decode_group<Kind>(entries, block, high, codes + group * 4 * sizeof(Ints));
      }
    }
    if (bits_of(least < splat(0))) move_common_factors(header, format, scales, codes);
  }
}

// Inputs [first, first + count) of the first panel, both multiples of 256, as a panel of their own at `to`.
inline Panels decode_grid(Panels panel, int first, int count, uint8_t* to) {
  const Format format = panel.format, decoded = decoded_format(format);
  const auto decode = format.coding == Coding::iq2_xxs   ? decode_blocks<Coding::iq2_xxs>
                      : format.coding == Coding::iq2_xs  ? decode_blocks<Coding::iq2_xs>
                      : format.coding == Coding::iq2_s   ? decode_blocks<Coding::iq2_s>
                      : format.coding == Coding::iq3_xxs ? decode_blocks<Coding::iq3_xxs>
                                                         : decode_blocks<Coding::iq3_s>;
  decode(panel.data + values_offset(format, panel.num_inputs, first) - block_header_bytes(format), format,
         count / kBlockSize, reinterpret_cast<float*>(to), to + values_offset(decoded, count));
  return {to, decoded, 1, count};
}

}  // namespace headrace::HEADRACE_ISA
