#include "weights/matrix.h"

#include <algorithm>

#include "weights/gguf_blocks.h"
#include "weights/records.h"

namespace headrace {

Matrix::Matrix(std::shared_ptr<Arena> arena, Format format, int num_outputs, int num_inputs, std::vector<int> order)
    : format(format),
      num_outputs(num_outputs),
      num_inputs(num_inputs),
      order(std::move(order)),
      arena_(std::move(arena)),
      memory_(arena_->take(packed_bytes(format, num_outputs, num_inputs))) {}

size_t Matrix::packed_bytes(Format format, int num_outputs, int num_inputs) {
  const bool integers = is_integer(format.values);
  require(checked_size(format.span) % kGroupSize == 0 || (integers && format.span == kGroupSize / 2),
          "a scale for 16 integers or for whole groups");
  require(!is_scaled(format.scales) || (format.scales == Number::int8 && kBlockSize % format.span == 0),
          "float scales, or int8 scales that divide a block");
  require(integers || format.offsets == Offsets::none, "offsets only on integers");
  require(!format.rotated || ((format.values == Number::int4 || format.values == Number::int8) &&
                              format == Format{.values = format.values, .rotated = true}),
          "rotation only in plain int4 and int8");
  return ceil_div(checked_size(num_outputs), kLanes) * panel_bytes(format, checked_size(num_inputs));
}

bool Matrix::reads(int width, int num_experts) const {
  if (order.empty()) return num_inputs == width;
  return order.size() == size_t(num_inputs) * num_experts &&
         std::ranges::all_of(order, [&](int input) { return input >= -1 && input < width; });
}

template <class Pack>
bool Matrix::fill(Runtime& runtime, int first_row, Rows rows, size_t row_bytes, Pack pack) {
  require(rows.size() % row_bytes == 0, "whole rows");
  require(first_row >= 0 && first_row % kLanes == 0 && first_row + rows.size() / row_bytes <= size_t(num_outputs),
          "rows inside the matrix, from a multiple of 16");
  const Runtime::Entry entry(runtime);
  const int num_rows = static_cast<int>(rows.size() / row_bytes);
  std::atomic<bool> representable = true;
  runtime.pool.run(ceil_div(num_rows, kLanes), [&](int panel, int thread) {
    const int row = panel * kLanes;
    uint8_t* to = memory_.data() + (first_row / kLanes + panel) * panel_bytes(format, num_inputs);
    if (!pack(&rows[row * row_bytes], std::min(kLanes, num_rows - row), to, thread)) representable = false;
  });
  return representable;
}

bool Matrix::fill_floats(Runtime& runtime, int first_row, Number source, Rows rows) {
  require(!is_scaled(source) && (format.rotated || source == format.values), "rows in the matrix's own float format");
  require(reinterpret_cast<uintptr_t>(rows.data()) % (bit_width(source) / 8) == 0, "aligned rows");
  return fill(runtime, first_row, rows, size_t(num_inputs) * bit_width(source) / 8,
              [&](const uint8_t* from, int num_rows, uint8_t* panel, int) {
                return runtime.kernels.pack_panel(from, source, num_rows, num_inputs, format, panel);
              });
}

bool Matrix::fill_records(Runtime& runtime, int first_row, Rows rows) {
  require(is_scaled(format.values), "records only for scaled numbers");
  return fill(runtime, first_row, rows, record_bytes(format, num_inputs),
              [&](const uint8_t* from, int num_rows, uint8_t* panel, int) {
                return pack_records(from, num_rows, format, num_inputs, panel);
              });
}

bool Matrix::fill_blocks(Runtime& runtime, int first_row, const std::string& block_type, Rows rows) {
  const BlockType* type = find_block_type(block_type);
  require(type && type->format == format && num_inputs % type->num_values == 0, "whole blocks of the matrix's format");
  const size_t row_bytes = size_t(num_inputs / type->num_values) * type->num_bytes;
  const size_t stride = record_bytes(format, num_inputs);
  return fill(runtime, first_row, rows, row_bytes, [&](const uint8_t* from, int num_rows, uint8_t* panel, int thread) {
    auto* records = reinterpret_cast<uint8_t*>(runtime.scratch(thread, kLanes * stride / sizeof(float)));
    for (int i = 0; i < num_rows; ++i) type->to_record(from + i * row_bytes, num_inputs, records + i * stride);
    return pack_records(records, num_rows, format, num_inputs, panel);
  });
}

}  // namespace headrace
