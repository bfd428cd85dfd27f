#include "executor/executor.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace headrace {

Executor::Executor(std::shared_ptr<Runtime> runtime, std::shared_ptr<Plan> plan, int num_blocks, int num_states,
                   bool may_screen)
    : runtime_(std::move(runtime)),
      plan_(std::move(plan)),
      num_blocks_(checked_size(num_blocks)),
      num_states_(num_states) {
  require(runtime_ && plan_ && plan_->output_, "a runtime and a finished plan");
  const auto* head = plan_->tail_.empty() ? nullptr : dynamic_cast<const MatmulStage*>(plan_->tail_.back().get());
  if (may_screen && head && head->products().size() == 1 && head->products()[0].out == plan_->output_ &&
      HeadScreen::suits(head->products()[0])) {
    screen_.emplace(head->products()[0], plan_->max_tail_rows());
  }
  // A stride with a large power of two in it would put one head's blocks in the same few cache sets.
  const size_t stride = plan_->block_bytes_ + (plan_->block_bytes_ % 16384 == 0 ? 4096 : 0);
  require(stride <= SIZE_MAX / num_blocks, "a cache that can be addressed");
  cache_memory_ = Mapping(stride * num_blocks);
  cache_ = {cache_memory_.data(), stride};
  if (!plan_->state_floats_) return;
  require(plan_->state_floats_ <= SIZE_MAX / sizeof(float) / checked_size(num_states), "states that can be addressed");
  state_memory_ = Mapping(plan_->state_floats_ * sizeof(float) * num_states);
  states_ = {state_memory_.data<float>(), plan_->state_floats_};
}

void Executor::check(const Chunk& chunk) const {
  const size_t num_tokens = chunk.token_ids.size();
  const auto all_below = [](const std::vector<int>& ids, int limit) {
    return std::ranges::all_of(ids, [&](int id) { return id >= 0 && id < limit; });
  };
  require(num_tokens > 0 && all_below(chunk.token_ids, plan_->num_token_ids_), "token ids inside the vocabulary");
  require(
      chunk.start >= 0 && chunk.start <= kMaxSize && chunk.start + num_tokens <= chunk.block_ids.size() * kBlockTokens,
      "a cache block for every position");
  require(all_below(chunk.block_ids, num_blocks_), "blocks inside the cache");
  require(chunk.num_drafts >= 0 && chunk.num_certain() >= 0, "drafts among the tokens");
  require(are_frequencies(chunk.frequencies), "finite frequencies");
  require((chunk.coordinates.empty() || chunk.coordinates.size() == 3 * num_tokens) &&
              all_below(chunk.coordinates, 4 * kMaxSize),
          "three coordinates for each token");
  require(chunk.embeddings.size() % plan_->embedding_width_ == 0, "whole embeddings");
  require(!states_.data || (chunk.state_slot >= 0 &&
                            std::max({chunk.state_slot, chunk.state_source, chunk.state_snapshot}) < num_states_),
          "state slots inside the pool");
}

void Executor::copy_state(int from, int to) {
  if (from >= 0 && to >= 0 && from != to) std::copy_n(states_.at(from), states_.slot_floats, states_.at(to));
}

template <class Run, class WorkOf>
void Executor::count(const std::string& name, Run run, WorkOf work) {
  if (!profile_) return run();
  const auto started = std::chrono::steady_clock::now();
  run();
  (*profile_)[name].seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
  (*profile_)[name] += work();
}

void Executor::run_stage(Stage& stage, const Step& step) {
  count(stage.name, [&] { stage.run(step); }, [&] { return stage.work(); });
}

std::map<std::string, Work> Executor::take_profile(bool enabled) {
  const Runtime::Entry entry(*runtime_);
  auto taken = std::exchange(profile_, std::nullopt).value_or(std::map<std::string, Work>());
  if (enabled) profile_.emplace();
  return taken;
}

void Executor::forward(const std::vector<Chunk>& chunks) {
  const Runtime::Entry entry(*runtime_);
  num_rows_ = 0;
  std::vector<Row> rows;
  std::vector<int> first_rows;
  for (const Chunk& chunk : chunks) {
    check(chunk);
    require(rows.size() + chunk.token_ids.size() <= size_t(plan_->max_rows_), "chunks that fit the step");
    first_rows.push_back(static_cast<int>(rows.size()));
    for (int i = 0; i < static_cast<int>(chunk.token_ids.size()); ++i) rows.push_back({&chunk, i});
  }
  if (rows.empty()) return;
  const std::span<const Chunk> with_state = states_.data ? chunks : std::span<const Chunk>();
  for (const Chunk& chunk : with_state) {
    if (chunk.start == 0) std::fill_n(states_.at(chunk.state_slot), states_.slot_floats, 0.0f);
    copy_state(chunk.state_source, chunk.state_slot);
  }
  const Step step{*runtime_, cache_, states_, static_cast<int>(rows.size()), chunks, first_rows, rows, {}};
  for (const auto& stage : plan_->body_) run_stage(*stage, step);
  for (const Chunk& chunk : with_state) copy_state(chunk.state_slot, chunk.state_snapshot);
  num_rows_ = step.num_rows;
}

void Executor::run_tail(const std::vector<int>& rows, std::span<const Readout> readouts,
                        const std::function<void(int, int)>& consume) {
  const Runtime::Entry entry(*runtime_);
  require(std::ranges::all_of(rows, [&](int row) { return row >= 0 && row < num_rows_; }), "rows of the latest step");
  const int total = static_cast<int>(rows.size());
  for (int first = 0; first < total; first += plan_->max_tail_rows()) {
    const int num_rows = std::min(plan_->max_tail_rows(), total - first);
    const Step step{*runtime_, cache_, states_, num_rows, {}, {}, {}, std::span(rows).subspan(first, num_rows)};
    for (const auto& stage : plan_->tail_) {
      bool screened = false;
      if (screen_ && !readouts.empty() && stage == plan_->tail_.back()) {
        count(
            stage->name, [&] { screened = screen_->run(*runtime_, readouts.subspan(first, num_rows)); },
            [&] { return screened ? screen_->work() : Work(); });
      }
      if (!screened) run_stage(*stage, step);
    }
    count("sampling", [&] { consume(first, num_rows); }, [] { return Work(); });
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
  run_tail(rows, readouts, [&](int first, int count) {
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
  run_tail(rows, {}, [&](int first, int count) {
    for (int row = 0; row < count; ++row)
      std::copy_n(plan_->output_->floats(row), width, &values[(first + row) * width]);
  });
  return values;
}

}  // namespace headrace
