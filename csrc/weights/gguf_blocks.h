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

  size_t row_bytes(int num_inputs) const { return size_t(num_inputs / num_values) * num_bytes; }
  void to_records(const uint8_t* rows, size_t num_rows, int num_inputs, uint8_t* records) const;
};

// Refuses it unless its blocks divide a row of `num_inputs`.
const BlockType& block_type_named(std::string_view name, int num_inputs);

}  // namespace headrace
