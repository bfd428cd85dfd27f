// The stages in which ranks meet.
#pragma once

#include "executor/gather.h"

namespace headrace {

class ColumnGatherStage : public Stage {
 public:
  explicit ColumnGatherStage(ColumnGather gather) : gather(std::move(gather)) {}

  void run(const Step& step) override {
    gather.run(step.runtime.pool, step.first_row, step.num_rows,
               [&](int row) { return !makes_output || step.turn.has(row); });
  }

  const ColumnGather gather;
  bool makes_output = false;  // of which a rank needs only the rows that it reads out
};

// Gives every context rank all the step's rows.
class RowGatherStage : public Stage {
 public:
  RowGatherStage(std::shared_ptr<Exchange> exchange, const Buffer& from, const Buffer& to)
      : exchange_(std::move(exchange)), from_(from), to_(to) {}

  void run(const Step& step) override { gather_rows(step.runtime.pool, *exchange_, step.row_bounds, from_, to_); }

 private:
  const std::shared_ptr<Exchange> exchange_;
  const Buffer &from_, &to_;
};

// Completes an embedding whose table is dealt by token: each row comes from the rank that has its token.
class EmbeddingGatherStage : public Stage {
 public:
  EmbeddingGatherStage(Deal tokens, const Buffer& values)
      : tokens_(std::move(tokens)), values_(values), rows_(tokens_.exchange->size) {}

  void run(const Step& step) override {
    for (std::vector<int>& rows : rows_) rows.clear();
    for (int row = step.first_row; row < step.first_row + step.num_rows; ++row)
      rows_[tokens_.owner(step.rows[row].token_id())].push_back(row);
    const size_t row_bytes = values_.row_bytes();
    tokens_.exchange->all_gather(
        step.runtime.pool,
        [&](int member) { return Exchange::Share{static_cast<int>(rows_[member].size()), row_bytes}; },
        [&](int i, uint8_t* slot) { std::memcpy(slot, values_.bytes(rows_[tokens_.exchange->index][i]), row_bytes); },
        [&](int member, int i, const uint8_t* slot) { std::memcpy(values_.bytes(rows_[member][i]), slot, row_bytes); });
  }

 private:
  const Deal tokens_;
  const Buffer& values_;
  std::vector<std::vector<int>> rows_;  // by member
};

// Between two stages of a pipeline: member 0 sends its rows of the buffer, and member 1 receives them.
class HandOverStage : public Stage {
 public:
  HandOverStage(std::shared_ptr<Exchange> exchange, const Buffer& values)
      : exchange_(std::move(exchange)), values_(values) {
    require(exchange_ && exchange_->size == 2, "a sender and a receiver");
  }

  void run(const Step& step) override {
    const int end = step.first_row + step.num_rows, bounds[] = {step.first_row, end, end};
    gather_rows(step.runtime.pool, *exchange_, bounds, values_, values_);
  }

 private:
  const std::shared_ptr<Exchange> exchange_;
  const Buffer& values_;
};

}  // namespace headrace
