#pragma once

#include <algorithm>
#include <functional>

#include "executor/stage.h"

namespace headrace {

// A run of ops that each need only their own row. A row passes through all of them while it is in the cache.
class RowStage : public Stage {
 public:
  using Op = std::function<void(const Step&, int row)>;
  // An op that treats each run of `unit` columns by itself, such as a head, and so can take a part of a row.
  struct ColumnOp {
    std::function<void(const Step&, int row, Part)> run;
    int width, unit;
    const Buffer* out;    // if any
    const Buffer* table;  // that every part reads whole, if any
  };

  // With `on_all_rows` it also takes the rows that other context ranks compute.
  explicit RowStage(bool on_all_rows = false) : on_all_rows_(on_all_rows) {}

  void append(Op op) { ops_.push_back(std::move(op)); }
  void append(ColumnOp op) {
    append([run = op.run](const Step& step, int row) { run(step, row, {}); });
    column_ops_.push_back(std::move(op));
  }

  // All the ops, or none if any of them needs whole rows.
  std::span<const ColumnOp> column_ops() const {
    return column_ops_.size() == ops_.size() ? column_ops_ : std::span<const ColumnOp>();
  }

  void run(const Step& step) override {
    const int first = on_all_rows_ ? 0 : step.first_row;
    const int count = on_all_rows_ ? static_cast<int>(step.rows.size()) : step.num_rows;
    // A task ends with a cache block where it can: two threads writing one block's keys would share every line.
    const int task_rows = std::clamp(count / step.runtime.pool.num_threads(), 2, kBlockTokens);
    step.runtime.pool.run(ceil_div(count, task_rows), [&](int task, int) {
      for (int row = first + task * task_rows; row < first + std::min(count, (task + 1) * task_rows); ++row) {
        for (const Op& op : ops_) op(step, row);
      }
    });
  }

 private:
  const bool on_all_rows_;
  std::vector<Op> ops_;
  std::vector<ColumnOp> column_ops_;
};

}  // namespace headrace
