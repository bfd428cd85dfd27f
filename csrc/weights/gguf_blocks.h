// GGUF's block types, and the kernel formats that hold each exactly.
#pragma once

#include <span>
#include <string_view>

#include "kernels/formats.h"

namespace headrace {

namespace blocks {
struct GridValues;
}

// Turns rows of whole blocks into the records of one format.
struct BlockReader {
  Format format;
  void (*read)(Format format, const uint8_t* rows, size_t num_rows, int num_inputs, uint8_t* records);

  void to_records(const uint8_t* rows, size_t num_rows, int num_inputs, uint8_t* records) const {
    read(format, rows, num_rows, num_inputs, records);
  }
};

struct BlockType {
  std::string_view name;
  int num_values, num_bytes;
  BlockReader held;   // as a matrix holds it, which may be as codes
  BlockReader plain;  // as plain levels, whose products have the same bits
  blocks::GridValues* grid;

  size_t row_bytes(int num_inputs) const { return size_t(num_inputs / num_values) * num_bytes; }
};

// An IQ1, IQ2 or IQ3 type needs its grid's values, entry by entry, before any other use. Calls must not overlap.
void set_grid(std::string_view name, std::span<const int8_t> values);

// Refuses it unless its blocks divide a row of `num_inputs`. Those of every type divide the default.
const BlockType& block_type_named(std::string_view name, int num_inputs = kBlockSize);

}  // namespace headrace
