#include "executor/matrix.h"

#include <algorithm>

namespace headrace {

Matrix::Matrix(Format format, int num_outputs, int num_inputs)
    : format(format),
      num_outputs(num_outputs),
      num_inputs(num_inputs),
      memory_(packed_bytes(format, num_outputs, num_inputs)) {}

size_t Matrix::packed_bytes(Format format, int num_outputs, int num_inputs) {
  return ceil_div(checked_size(num_outputs), kLanes) * panel_bytes(format, checked_size(num_inputs));
}

bool Matrix::fill(Runtime& runtime, int first_row, Format source, std::span<const uint8_t> rows) {
  require(!is_integer(source) && (is_integer(format) || source == format), "rows in the matrix's own float format");
  const size_t row_bytes = size_t(num_inputs) * bit_width(source) / 8;
  require(rows.size() % row_bytes == 0 && reinterpret_cast<uintptr_t>(rows.data()) % (bit_width(source) / 8) == 0,
          "whole, aligned rows");
  require(first_row >= 0 && first_row % kLanes == 0 && first_row + rows.size() / row_bytes <= size_t(num_outputs),
          "rows inside the matrix, from a multiple of 16");
  const Runtime::Entry entry(runtime);
  const int num_rows = static_cast<int>(rows.size() / row_bytes);
  std::atomic<bool> representable = true;
  runtime.pool.run(ceil_div(num_rows, kLanes), [&](int panel, int) {
    const int row = panel * kLanes;
    uint8_t* to = memory_.data() + (first_row / kLanes + panel) * panel_bytes(format, num_inputs);
    if (!runtime.kernels.pack_panel(&rows[row * row_bytes], source, std::min(kLanes, num_rows - row), num_inputs,
                                    format, to)) {
      representable = false;
    }
  });
  return representable;
}

}  // namespace headrace
