#pragma once

#include <deque>
#include <memory>
#include <optional>

#include "executor/matmul_stage.h"
#include "executor/row_stage.h"

namespace headrace {

// A program as buffers and stages, appended op by op. Buffers are named by number. The body runs on every row of a
// step; the tail, from begin_tail() on, runs only on the rows that are read, a few at a time.
class Plan {
 public:
  using Stages = std::vector<std::unique_ptr<Stage>>;

  // Enough rows to keep the head compute-bound, and few enough that their logits stay small.
  static constexpr int kMaxTailRows = 64;

  explicit Plan(int max_rows) : max_rows_(checked_size(max_rows)) {}

  int buffer(int width, bool grouped);
  void begin_tail();
  void finish(int output);

  void embed(std::shared_ptr<Matrix> table, int out);
  // Normalises each run of weight.size() values.
  void norm(int x, std::vector<float> weight, std::vector<float> bias, float eps, bool centered, int out);
  void activate(int x, Activation kind, int out);
  void add(int a, int b, int out);
  void mul(int a, int b, int out);
  void quantize(int x, int out);
  void take_rows(int x, int out);
  // Each row's cosines, then its sines.
  void angles(std::vector<float> frequencies, int out);
  void rope(int x, int angles, int head_dim, int out);
  void linear(int x, Projection main, std::optional<Activation> activation, std::optional<Projection> up,
              std::optional<int> residual, int out);
  void attention(int q, int k, int v, int head_dim, float scale, Format cache_format, int out);

 private:
  friend class Executor;

  const Buffer& any(int id) const;
  const Buffer& floats(int id) const;
  const Buffer& floats(int id, int width) const;
  Stages& stages();
  void append(RowStage::Op op);
  void elementwise(int a, int b, int out, decltype(&Kernels::add) kernel);
  int max_tail_rows() const { return std::min(max_rows_, kMaxTailRows); }

  const int max_rows_;
  std::deque<Buffer> buffers_;  // a deque keeps the stages' references valid
  Stages body_, tail_;
  bool in_tail_ = false;
  int num_body_buffers_ = 0;
  const Buffer* output_ = nullptr;
  int num_token_ids_ = kMaxSize;
  size_t block_bytes_ = 0;
  Mapping partials_;
};

}  // namespace headrace
