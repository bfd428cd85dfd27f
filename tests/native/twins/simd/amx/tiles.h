// AMX's instructions in software, in place of csrc/simd/amx/tiles.h. What would fault on the processor aborts here.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "simd/amx/config.h"

namespace headrace::amx {

struct Tile {
  int num_rows, row_bytes;
  int8_t bytes[16][64];
};
inline thread_local Tile tiles[8];

inline void must(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "AMX would fault: %s\n", rule);
  std::abort();
}

inline Tile& tile_in_use(int index) {
  must(index < 8 && tiles[index].num_rows && tiles[index].row_bytes % 4 == 0, "a tile has rows of whole words");
  return tiles[index];
}

inline void release_tiles() { std::memset(tiles, 0, sizeof tiles); }

// Reads the bytes at the offsets that the processor does, and not through the fields.
inline void configure_tiles(const TileConfig& config) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(&config);
  must(bytes[0] == 1, "the palette is 1");
  for (int i = 1; i < 16; ++i) must(!bytes[i], "the start row and the reserved bytes are zero");
  release_tiles();
  for (int i = 0; i < 16; ++i) {
    const int row_bytes = bytes[16 + 2 * i] | bytes[17 + 2 * i] << 8, num_rows = bytes[48 + i];
    must(row_bytes <= 64 && num_rows <= 16 && !row_bytes == !num_rows, "a tile has 1 to 16 rows of 1 to 64 bytes");
    must(i < 8 || !num_rows, "there are eight tiles");
    if (i < 8) tiles[i] = {num_rows, row_bytes, {}};
  }
}

template <int Index>
inline void zero_tile() {
  std::memset(tile_in_use(Index).bytes, 0, sizeof(Tile::bytes));
}

template <int Index>
inline void load_tile(const void* from, size_t stride) {
  Tile& tile = tile_in_use(Index);
  for (int row = 0; row < tile.num_rows; ++row) {
    std::memcpy(tile.bytes[row], static_cast<const char*>(from) + row * stride, tile.row_bytes);
  }
}

template <int Index>
inline void store_tile(void* to, size_t stride) {
  const Tile& tile = tile_in_use(Index);
  for (int row = 0; row < tile.num_rows; ++row) {
    std::memcpy(static_cast<char*>(to) + row * stride, tile.bytes[row], tile.row_bytes);
  }
}

template <int Sums, int Left, int Right>
inline void multiply_tiles() {
  static_assert(Sums != Left && Sums != Right && Left != Right);
  Tile& sums = tile_in_use(Sums);
  const Tile &left = tile_in_use(Left), &right = tile_in_use(Right);
  must(sums.num_rows == left.num_rows && sums.row_bytes == right.row_bytes && left.row_bytes == 4 * right.num_rows,
       "the three shapes make a product");
  for (int row = 0; row < sums.num_rows; ++row) {
    for (int lane = 0; lane < sums.row_bytes; lane += 4) {
      int32_t sum;
      std::memcpy(&sum, &sums.bytes[row][lane], sizeof sum);
      for (int k = 0; k < left.row_bytes; ++k) sum += left.bytes[row][k] * right.bytes[k / 4][lane + k % 4];
      std::memcpy(&sums.bytes[row][lane], &sum, sizeof sum);
    }
  }
}

}  // namespace headrace::amx
