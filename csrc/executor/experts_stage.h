#pragma once

#include "executor/gather.h"
#include "executor/product.h"

namespace headrace {

struct Routing {
  int top_k;
  bool normalize;             // the chosen experts' probabilities, to a sum of 1
  std::vector<float> scales;  // which then multiply them, by expert, or empty
};

// Tensor ranks may each have some of the experts, or some of every expert's inner columns.
struct ExpertShares {
  std::optional<Deal> experts;
  std::optional<ColumnGather> inner;
};

// Routes each row, sorts the rows by expert, runs all the experts' MLPs as two loops, and sums each row's results.
class ExpertsStage : public Stage {
 public:
  // `inner` and `outer` are the two halves of the MLP, on buffers with top_k rows for each row of `x`.
  ExpertsStage(const Buffer& x, const Buffer& logits, Routing routing, Product inner, Product outer,
               ExpertShares shares, const Buffer& out);

  void run(const Step& step) override;
  Work work() const override {
    Work both = tasks_[0].work();
    both += tasks_[1].work();
    return both;
  }

 private:
  struct Pick {
    int expert;
    float weight;
    int sorted_row;
  };

  std::span<Pick> picks_of(int row) { return {&picks_[size_t(row) * routing_.top_k], size_t(routing_.top_k)}; }
  int first_expert() const { return shares_.experts ? shares_.experts->first() : 0; }
  int num_experts() const { return shares_.experts ? shares_.experts->count() : logits_.width; }
  bool is_here(int expert) const { return expert >= first_expert() && expert < first_expert() + num_experts(); }
  void multiply(Runtime& runtime, const Product& product, ProductTasks& tasks) const;
  void route(const Step& step, int row, int thread);
  void sort_by_expert(int num_rows);

  const Buffer &x_, &logits_, &out_;
  const Routing routing_;
  const Product inner_, outer_;
  const ExpertShares shares_;
  std::vector<Pick> picks_;       // [row][top_k], the likeliest first
  std::vector<RowRange> ranges_;  // of this rank's experts that have rows, under their numbers here
  std::vector<int> slots_;        // of the sorted rows
  std::vector<int> row_bounds_;   // of each rank's experts
  ProductTasks tasks_[2];         // inner and outer
};

}  // namespace headrace
