#pragma once

#include <span>

#include "executor/runtime.h"

namespace headrace {

// A weight [num_outputs, num_inputs], packed into panels.
class Matrix {
 public:
  Matrix(Format format, int num_outputs, int num_inputs);

  static size_t packed_bytes(Format format, int num_outputs, int num_inputs);

  // Packs whole rows of `source` floats from `first_row`, a multiple of 16. False if the format cannot hold a value.
  bool fill(Runtime& runtime, int first_row, Format source, std::span<const uint8_t> rows);

  Panels panels(int first, int count) const {
    return {memory_.data() + first * panel_bytes(format, num_inputs), format, count, num_inputs};
  }
  int num_panels() const { return ceil_div(num_outputs, kLanes); }

  const Format format;
  const int num_outputs;
  const int num_inputs;

 private:
  Mapping memory_;
};

}  // namespace headrace
