#include "executor/executor.h"

#include <algorithm>

namespace headrace {

Executor::Executor(std::shared_ptr<Runtime> runtime, std::shared_ptr<Plan> plan, int num_blocks)
    : runtime_(std::move(runtime)), plan_(std::move(plan)), num_blocks_(checked_size(num_blocks)) {
  require(runtime_ && plan_ && plan_->output_, "a runtime and a finished plan");
  // A stride with a large power of two in it would put one head's blocks in the same few cache sets.
  const size_t stride = plan_->block_bytes_ + (plan_->block_bytes_ % 16384 == 0 ? 4096 : 0);
  require(stride <= SIZE_MAX / num_blocks, "a cache that can be addressed");
  cache_memory_ = Mapping(stride * num_blocks);
  cache_ = {cache_memory_.data(), stride};
}

void Executor::forward(const std::vector<Chunk>& chunks) {
  const Runtime::Entry entry(*runtime_);
  num_rows_ = 0;
  std::vector<Row> rows;
  for (const Chunk& chunk : chunks) {
    require(!chunk.token_ids.empty() && rows.size() + chunk.token_ids.size() <= size_t(plan_->max_rows_),
            "chunks that are not empty and fit the step");
    require(chunk.start >= 0 && chunk.start <= kMaxSize &&
                chunk.start + chunk.token_ids.size() <= chunk.block_ids.size() * kBlockTokens,
            "a cache block for every position");
    require(std::ranges::all_of(chunk.block_ids, [&](int id) { return id >= 0 && id < num_blocks_; }),
            "blocks inside the cache");
    int position = chunk.start;
    for (const int token_id : chunk.token_ids) {
      require(token_id >= 0 && token_id < plan_->num_token_ids_, "token ids inside the vocabulary");
      rows.push_back({token_id, position, chunk.block_ids[position / kBlockTokens]});
      ++position;
    }
  }
  if (rows.empty()) return;
  const Step step{*runtime_, cache_, static_cast<int>(rows.size()), chunks, rows, {}};
  for (const auto& stage : plan_->body_) stage->run(step);
  num_rows_ = step.num_rows;
}

void Executor::run_tail(const std::vector<int>& rows, const std::function<void(int, int)>& consume) {
  const Runtime::Entry entry(*runtime_);
  require(std::ranges::all_of(rows, [&](int row) { return row >= 0 && row < num_rows_; }), "rows of the latest step");
  const int total = static_cast<int>(rows.size());
  for (int first = 0; first < total; first += plan_->max_tail_rows()) {
    const int count = std::min(plan_->max_tail_rows(), total - first);
    const Step step{*runtime_, cache_, count, {}, {}, std::span(rows).subspan(first, count)};
    for (const auto& stage : plan_->tail_) stage->run(step);
    consume(first, count);
  }
}

std::vector<Sample> Executor::sample(const std::vector<Readout>& readouts) {
  const int vocab_size = output_width();
  std::vector<int> rows;
  for (const Readout& readout : readouts) {
    check_readout(readout, vocab_size);
    rows.push_back(readout.row);
  }
  std::vector<Sample> samples(readouts.size());
  run_tail(rows, [&](int first, int count) {
    runtime_->pool.run(count, [&](int row, int thread) {
      samples[first + row] = read_logits(runtime_->kernels, plan_->output_->floats(row), vocab_size,
                                         readouts[first + row], runtime_->scratch(thread, vocab_size));
    });
  });
  return samples;
}

std::vector<float> Executor::read(const std::vector<int>& rows) {
  const size_t width = output_width();
  std::vector<float> values(rows.size() * width);
  run_tail(rows, [&](int first, int count) {
    for (int row = 0; row < count; ++row)
      std::copy_n(plan_->output_->floats(row), width, &values[(first + row) * width]);
  });
  return values;
}

}  // namespace headrace
