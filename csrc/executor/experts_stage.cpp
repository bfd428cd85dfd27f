#include "executor/experts_stage.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace headrace {

ExpertsStage::ExpertsStage(const Buffer& x, const Buffer& logits, Routing routing, Product inner, Product outer,
                           ExpertShares shares, const Buffer& out)
    : x_(x),
      logits_(logits),
      out_(out),
      routing_(std::move(routing)),
      inner_(std::move(inner)),
      outer_(std::move(outer)),
      shares_(std::move(shares)) {
  require(routing_.top_k <= logits.width, "no more experts chosen than there are", routing_.top_k);
  require(routing_.scales.empty() || routing_.scales.size() == size_t(logits.width), "a scale for each expert");
  require(!shares_.experts || shares_.experts->total() == logits.width, "every expert on some rank");
  inner_.check(num_experts());
  outer_.check(num_experts());
}

void ExpertsStage::route(const Step& step, int row, int thread) {
  const Kernels& kernels = step.runtime.kernels;
  const int n = logits_.width;
  float* weights = step.runtime.scratch(thread, n);
  const float* logits = logits_.floats(step.first_row + row);
  const float peak = kernels.maximum(logits, n);
  const float total = kernels.exponentiate(logits, n, peak, 1, weights);
  const std::span picks = picks_of(row);
  float chosen = 0;
  for (Pick& pick : picks) {
    // Of equals the lowest id. NaN matches nothing: it takes the last expert, and reaches the output as its weight.
    const float best = kernels.maximum(weights, n);
    pick = {std::min(n - 1, kernels.find_above(weights, 0, n, std::nextafter(best, -1.0f))), best, 0};
    weights[pick.expert] = -1;
    chosen += best;
  }
  for (Pick& pick : picks) {
    pick.weight /= routing_.normalize ? chosen : total;
    if (!routing_.scales.empty()) pick.weight *= routing_.scales[pick.expert];
  }
}

void ExpertsStage::sort_by_expert(int num_rows) {
  ranges_.assign(logits_.width, {0, 0});
  const std::span picks(picks_.data(), size_t(num_rows) * routing_.top_k);
  for (Pick& pick : picks) pick.sorted_row = ranges_[pick.expert].count++;
  for (int expert = 0, first = 0; expert < logits_.width; first += ranges_[expert++].count) {
    ranges_[expert] = {first, ranges_[expert].count, expert};
  }
  for (Pick& pick : picks) pick.sorted_row += ranges_[pick.expert].first;
  if (shares_.experts) {
    row_bounds_.clear();
    for (const int expert : shares_.experts->bounds)
      row_bounds_.push_back(expert < logits_.width ? ranges_[expert].first : static_cast<int>(picks.size()));
  }
  std::erase_if(ranges_, [&](const RowRange& range) { return range.count == 0 || !is_here(range.expert); });
  for (RowRange& range : ranges_) range.expert -= first_expert();
}

void ExpertsStage::multiply(Runtime& runtime, const Product& product, ProductTasks& tasks) const {
  tasks.clear();
  for (const RowRange& range : ranges_) tasks.add(product, range);
  tasks.cut(runtime.pool.num_threads());
  tasks.run(runtime, slots_);
}

void ExpertsStage::run(const Step& step) {
  ThreadPool& pool = step.runtime.pool;
  const Kernels& kernels = step.runtime.kernels;
  picks_.resize(size_t(step.num_rows) * routing_.top_k);
  pool.run(step.num_rows, [&](int row, int thread) { route(step, row, thread); });
  sort_by_expert(step.num_rows);
  slots_.resize(step.slots.empty() ? 0 : picks_.size());
  for (size_t i = 0; i < slots_.size(); ++i)
    slots_[picks_[i].sorted_row] = step.slots[step.first_row + i / routing_.top_k];
  pool.run(step.num_rows, [&](int row, int) {
    for (const Pick& pick : picks_of(row)) {
      if (is_here(pick.expert))
        std::memcpy(inner_.x->bytes(pick.sorted_row), x_.bytes(step.first_row + row), x_.row_bytes());
    }
  });
  multiply(step.runtime, inner_, tasks_[0]);
  if (shares_.inner) shares_.inner->run(pool, 0, static_cast<int>(picks_.size()), [](int) { return true; });
  multiply(step.runtime, outer_, tasks_[1]);
  if (shares_.experts) gather_rows(pool, *shares_.experts->exchange, row_bounds_, *outer_.out, *outer_.out);
  pool.run(step.num_rows, [&](int row, int) {
    float* sum = out_.floats(step.first_row + row);
    std::fill_n(sum, out_.width, 0.0f);
    for (const Pick& pick : picks_of(row)) {
      float* result = outer_.out->floats(pick.sorted_row);
      kernels.scale(result, pick.weight, out_.width, result);
      kernels.add(sum, result, out_.width, sum);
    }
  });
}

}  // namespace headrace
