#include "executor/experts_stage.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace headrace {

ExpertsStage::ExpertsStage(const Buffer& x, const Buffer& logits, Routing routing, Product inner, Product outer,
                           const Buffer& out)
    : x_(x), logits_(logits), out_(out), routing_(routing), inner_(std::move(inner)), outer_(std::move(outer)) {
  require(routing.top_k <= logits.width, "no more experts chosen than there are");
  inner_.check(logits.width);
  outer_.check(logits.width);
}

void ExpertsStage::route(const Step& step, int row, int thread) {
  const Kernels& kernels = step.runtime.kernels;
  const int n = logits_.width;
  float* weights = step.runtime.scratch(thread, n);
  const float peak = kernels.maximum(logits_.floats(row), n);
  const float total = kernels.exponentiate(logits_.floats(row), n, peak, 1, weights);
  const std::span picks(&picks_[size_t(row) * routing_.top_k], routing_.top_k);
  float chosen = 0;
  for (Pick& pick : picks) {
    // Of equals the lowest id. NaN matches nothing: it takes the last expert, and reaches the output as its weight.
    const float best = kernels.maximum(weights, n);
    pick = {std::min(n - 1, kernels.find_above(weights, 0, n, std::nextafter(best, -1.0f))), best, 0};
    weights[pick.expert] = -1;
    chosen += best;
  }
  for (Pick& pick : picks) pick.weight /= routing_.normalize ? chosen : total;
}

void ExpertsStage::sort_by_expert(int num_rows) {
  ranges_.assign(logits_.width, {0, 0});
  const std::span picks(picks_.data(), size_t(num_rows) * routing_.top_k);
  for (Pick& pick : picks) pick.sorted_row = ranges_[pick.expert].count++;
  for (int expert = 0, first = 0; expert < logits_.width; first += ranges_[expert++].count) {
    ranges_[expert] = {first, ranges_[expert].count, expert};
  }
  for (Pick& pick : picks) pick.sorted_row += ranges_[pick.expert].first;
  std::erase_if(ranges_, [](const RowRange& range) { return range.count == 0; });
}

void ExpertsStage::run(const Step& step) {
  ThreadPool& pool = step.runtime.pool;
  const Kernels& kernels = step.runtime.kernels;
  const auto picks_of = [&](int row) { return std::span(&picks_[size_t(row) * routing_.top_k], routing_.top_k); };
  picks_.resize(size_t(step.num_rows) * routing_.top_k);
  pool.run(step.num_rows, [&](int row, int thread) { route(step, row, thread); });
  sort_by_expert(step.num_rows);
  pool.run(step.num_rows, [&](int row, int) {
    for (const Pick& pick : picks_of(row)) std::memcpy(inner_.x->bytes(pick.sorted_row), x_.bytes(row), x_.row_bytes());
  });
  for (const Product* product : {&inner_, &outer_}) {
    ProductTasks& tasks = tasks_[product == &outer_];
    tasks.clear();
    const int loop_panels = static_cast<int>(ranges_.size()) * product->num_panels();
    for (const RowRange& range : ranges_) tasks.add(*product, range, loop_panels, pool.num_threads());
    tasks.run(step.runtime);
  }
  pool.run(step.num_rows, [&](int row, int) {
    std::fill_n(out_.floats(row), out_.width, 0.0f);
    for (const Pick& pick : picks_of(row)) {
      float* result = outer_.out->floats(pick.sorted_row);
      kernels.scale(result, pick.weight, out_.width, result);
      kernels.add(out_.floats(row), result, out_.width, out_.floats(row));
    }
  });
}

}  // namespace headrace
