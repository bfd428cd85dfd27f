#pragma once

#include "executor/product.h"

namespace headrace {

struct Routing {
  int top_k;
  bool normalize;  // the chosen experts' probabilities, to a sum of 1
};

// Routes each row, sorts the rows by expert, runs all the experts' MLPs as two loops, and sums each row's results.
class ExpertsStage : public Stage {
 public:
  // `inner` and `outer` are the two halves of the MLP, on buffers with top_k rows for each row of `x`.
  ExpertsStage(const Buffer& x, const Buffer& logits, Routing routing, Product inner, Product outer, const Buffer& out);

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

  void route(const Step& step, int row, int thread);
  void sort_by_expert(int num_rows);

  const Buffer &x_, &logits_, &out_;
  const Routing routing_;
  const Product inner_, outer_;
  std::vector<Pick> picks_;  // [row][top_k], the likeliest first
  std::vector<RowRange> ranges_;
  ProductTasks tasks_[2];  // inner and outer
};

}  // namespace headrace
