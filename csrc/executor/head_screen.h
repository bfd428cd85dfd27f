// Finds a greedy token without reading the whole head, which is 40% of a small 4-bit model.
//
// A 5-bit copy gives every logit to within a proven margin, and only the panels whose upper bound reaches a known exact
// logit are multiplied in full. So the token is the one that the whole head would give, ties included.
// A tensor rank finds the best of its own tokens so.
#pragma once

#include "executor/product.h"
#include "executor/sampler.h"

namespace headrace {

class HeadScreen {
 public:
  // Whether a copy would be smaller, and the margins hold.
  static bool suits(const Product& head, int first_token);

  HeadScreen(const Product& head, int first_token, int max_rows);

  // In place of the head, for one readout on each row. False, with nothing done, if they are not all greedy, an adapter
  // changes the head, or it would not pay. Otherwise the winner's logit is exact, and each other is exact or still
  // loses.
  bool run(Runtime& runtime, std::span<const Readout> readouts, std::span<const int> slots);
  const Work& work() const { return work_; }

 private:
  // A logit's margin is error * its panel's longest error + weight * its panel's longest row.
  struct Reach {
    float error, weight;
  };

  void build(Runtime& runtime);
  Reach reach_of(int row) const;
  void find_contenders(Runtime& runtime, const Readout& readout, int row, int thread);
  void rescore(Runtime& runtime, int row, int panel, int thread) const;

  const Buffer& input_;  // which is first rounded, if it is not the head's
  const Product head_;
  const int first_token_;
  const Buffer rounded_;  // the input, if the head takes floats
  std::optional<Product> screen_;
  std::vector<PanelLengths> lengths_;
  float longest_ = 0;  // of all the rows, the head's or the copy's
  ProductTasks tasks_;
  std::vector<std::vector<int>> contenders_;  // panels, for each row
  int max_paying_rows_ = kMaxSize;
  int64_t num_calls_ = 0;
  float share_ = 0;  // of the panels, that a row has lately needed in full
  Work work_;
};

}  // namespace headrace
