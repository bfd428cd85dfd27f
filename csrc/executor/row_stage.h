#pragma once

#include <algorithm>
#include <functional>

#include "executor/stage.h"

namespace headrace {

// A run of ops that each need only their own row. A row passes through all of them while it is in the cache.
class RowStage : public Stage {
 public:
  using Op = std::function<void(const Step&, int row)>;

  void append(Op op) { ops_.push_back(std::move(op)); }

  void run(const Step& step) override {
    // A task ends with a cache block where it can: two threads writing one block's keys would share every line.
    const int task_rows = std::clamp(step.num_rows / step.runtime.pool.num_threads(), 2, kBlockTokens);
    step.runtime.pool.run(ceil_div(step.num_rows, task_rows), [&](int task, int) {
      for (int row = task * task_rows; row < std::min(step.num_rows, (task + 1) * task_rows); ++row) {
        for (const Op& op : ops_) op(step, row);
      }
    });
  }

 private:
  std::vector<Op> ops_;
};

}  // namespace headrace
