// GGUF's block types, and the kernel format that holds each exactly.
#pragma once

#include <string_view>

#include "kernels/formats.h"

namespace headrace {

struct BlockType {
  std::string_view name;
  int num_values, num_bytes;
  Format format;
  void (*to_record)(const uint8_t* row, int num_inputs, uint8_t* record);  // of whole blocks
};

const BlockType* find_block_type(std::string_view name);  // null if there is none

}  // namespace headrace
