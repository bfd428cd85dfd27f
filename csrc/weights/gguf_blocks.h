// GGUF's block types, and the kernel format that holds each exactly.
#pragma once

#include <string_view>

#include "kernels/formats.h"

namespace headrace {

// Where one block's parts go in a record.
struct BlockTarget {
  uint8_t *scales, *block_scale, *minima, *block_minimum, *levels;
};

struct BlockType {
  std::string_view name;
  int num_values, num_bytes;
  Format format;
  void (*unpack)(const uint8_t* block, BlockTarget to);

  // A row of whole blocks into a record.
  void to_record(const uint8_t* row, int num_inputs, uint8_t* record) const;
};

const BlockType* find_block_type(std::string_view name);  // null if there is none

}  // namespace headrace
