// The 64 bytes that give AMX's eight tiles their shapes.
#pragma once

#include <cstddef>

#include "simd/common.h"

namespace headrace::amx {

constexpr int kTileRows = 16;

struct TileConfig {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t row_bytes[16] = {};
  uint8_t num_rows[16] = {};

  void describe(int tile, int rows, size_t bytes) {
    num_rows[tile] = uint8_t(rows);
    row_bytes[tile] = uint16_t(bytes);
  }
};
static_assert(sizeof(TileConfig) == 64);

}  // namespace headrace::amx
