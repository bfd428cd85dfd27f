#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/runtime.h"
#include "weights/arena.h"
#include "weights/gguf_blocks.h"

namespace headrace {

class Matrix;

// Rows that lie in a file as the matrix takes them: blocks of a GGUF type, or without one its own floats.
struct FileRun {
  std::shared_ptr<Matrix> matrix;
  int first_row, num_rows;
  std::string block_type, path;
  int64_t offset;
};

// A weight [num_outputs, num_inputs], packed into panels.
class Matrix {
 public:
  using Rows = std::span<const uint8_t>;

  // Column i reads input order[i], or nothing if that is -1. Stacked experts have an order each; empty is no order.
  Matrix(std::shared_ptr<Arena> arena, Format format, int num_outputs, int num_inputs, std::vector<int> order);

  static size_t packed_bytes(Format format, int num_outputs, int num_inputs);

  // These pack whole rows from `first_row`, a multiple of 16. False if the format cannot hold a value.
  bool fill_floats(Runtime& runtime, int first_row, Number source, Rows rows);
  bool fill_records(Runtime& runtime, int first_row, Rows rows);
  bool fill_blocks(Runtime& runtime, int first_row, const std::string& block_type, Rows rows);

  // Packs the runs as one loop. False if a file or a value is at fault, which the calls above can then name.
  static bool fill_from_files(Runtime& runtime, const std::vector<FileRun>& runs);

  Panels panels(int first, int count) const {
    return {memory_.data() + first * panel_bytes(format, num_inputs), format, count, num_inputs};
  }
  int num_panels() const { return ceil_div(num_outputs, kLanes); }
  bool reads(int width, int num_experts) const;
  // Any contents are safe to multiply.
  std::span<uint8_t> bytes() const { return memory_; }

  const Format format;
  const int num_outputs;
  const int num_inputs;
  const std::vector<int> order;

 private:
  // Calls pack(rows, num_rows, panel, thread) for each panel.
  template <class Pack>
  bool fill(Runtime& runtime, int first_row, Rows rows, size_t row_bytes, Pack pack);

  void check_rows(int first_row, size_t num_rows) const;
  const BlockType& own_block_type(const std::string& name) const;
  uint8_t* panel_at(int row) const { return memory_.data() + row / kLanes * panel_bytes(format, num_inputs); }
  // `records` has room for 16.
  bool pack_blocks(const BlockType& type, const uint8_t* rows, int num_rows, uint8_t* records, uint8_t* panel) const;

  const std::shared_ptr<Arena> arena_;
  const std::span<uint8_t> memory_;
};

}  // namespace headrace
