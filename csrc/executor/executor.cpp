#include "executor/executor.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <utility>

namespace headrace {

Executor::Executor(std::shared_ptr<Runtime> runtime, std::shared_ptr<Plan> plan, std::vector<int> num_blocks,
                   int num_states, bool may_screen)
    : runtime_(std::move(runtime)),
      plan_(std::move(plan)),
      num_blocks_(std::move(num_blocks)),
      num_states_(checked_range(num_states, 0, kMaxSize, "counts of states")) {
  require(runtime_ && plan_ && plan_->is_finished_, "a runtime and a finished plan");
  // A plan's buffers and tasks are guarded by one runtime's lock.
  require(!std::exchange(plan_->has_executor_, true), "a plan that no other executor has had");
  if (may_screen) find_screen();
  require(num_blocks_.size() >= plan_->cache_groups_.size(), "a count of blocks for each table", num_blocks_.size());
  plan_->cache_groups_.resize(num_blocks_.size());  // a pipeline's stage may have no layer of a group
  for (size_t table = 0; table < num_blocks_.size(); ++table) {
    // A stride with a large power of two in it would put one head's blocks in the same few cache sets.
    const size_t block_bytes = plan_->cache_groups_[table].block_bytes;
    const size_t stride = block_bytes + (block_bytes && block_bytes % 16384 == 0 ? 4096 : 0);
    require(stride <= SIZE_MAX / checked_size(num_blocks_[table]), "a cache that can be addressed");
    caches_.push_back({cache_memory_.emplace_back(stride * num_places(table)).data(), stride});
  }
  if (!plan_->state_floats_) return;
  require(plan_->state_floats_ <= SIZE_MAX / sizeof(float) / checked_size(num_states), "states that can be addressed");
  state_memory_ = Mapping(plan_->state_floats_ * sizeof(float) * num_states);
  states_ = {state_memory_.data<float>(), plan_->state_floats_};
}

void Executor::find_screen() {
  const auto [head, first_token] = plan_->head_;
  if (!head || !HeadScreen::suits(head->products()[0], first_token)) return;
  screen_.emplace(head->products()[0], first_token, plan_->max_tail_rows());
  screened_stage_ = head;
}

void Executor::check(const Chunk& chunk) const {
  const size_t num_tokens = chunk.token_ids.size();
  require(num_tokens > 0, "a token in each chunk");
  check_indices(chunk.token_ids, plan_->num_token_ids_, "token ids");
  checked_range(chunk.start, 0, kMaxSize, "positions");
  require(chunk.block_tables.size() == caches_.size(), "a block table for each cache group", chunk.block_tables.size());
  for (size_t index = 0; index < caches_.size(); ++index) check_table(chunk, index);
  require(chunk.num_drafts >= 0 && chunk.num_certain() >= 0, "a count of drafts among the tokens", chunk.num_drafts);
  require(are_frequencies(chunk.frequencies), "frequencies from 0 to 1e6");
  require(chunk.coordinates.empty() || chunk.coordinates.size() == 3 * num_tokens, "three coordinates for each token",
          chunk.coordinates.size());
  for (const auto* given : {&chunk.coordinates, &chunk.earlier_coordinates})
    check_indices(*given, 4 * kMaxSize, "coordinates");
  require(chunk.embeddings.size() % plan_->embedding_width_ == 0, "floats that make whole embeddings",
          chunk.embeddings.size());
  require(std::ranges::is_sorted(chunk.media_rows), "rows of media in order");
  int earliest = 0;
  for (const auto& [begin, end] : chunk.spans) {
    require(begin >= earliest && end > begin && size_t(end) <= chunk.start + num_tokens,
            "spans in order, which end within their chunk", end);
    earliest = end;
  }
  checked_range(chunk.adapter_slot, -1, plan_->num_adapter_slots_ - 1, "adapters' slots");
  if (!states_.data) return;
  checked_range(chunk.state_slot, 0, num_states_ - 1, "state slots");
  for (const int slot : {chunk.state_source, chunk.state_snapshot})
    checked_range(slot, -1, num_states_ - 1, "state slots");
}

void Executor::check_table(const Chunk& chunk, size_t index) const {
  const std::span<const int> table = chunk.block_tables[index];
  const size_t end = chunk.start + chunk.token_ids.size();
  require(end <= table.size() * kBlockTokens, "only positions that have a cache block", end - 1);
  const int first_seen = std::max(0, chunk.start + 1 - plan_->cache_groups_[index].reach) / kBlockTokens;
  for (const int block : table.first(first_seen))
    checked_range(block, kNoBlock, num_blocks_[index] - 1, "cache blocks");
  check_indices(table.subspan(first_seen), num_blocks_[index], "cache blocks");
}

const Cache& Executor::checked_cache(int table, std::initializer_list<int> blocks) const {
  checked_range(table, 0, static_cast<int>(caches_.size()) - 1, "block tables");
  check_indices(blocks, num_blocks_[table], "cache blocks");
  return caches_[table];
}

void Executor::copy_block(int table, int source, int target) {
  const Runtime::Entry entry(*runtime_, 0);
  const Cache& cache = checked_cache(table, {source, target});
  const Plan::CacheGroup& group = plan_->cache_groups_[table];
  const BlockPlaces places = group.places();
  uint8_t *from = cache.at(places.place(source), 0), *to = cache.at(places.place(target), 0);
  if (places.holder(source) != places.holder(target)) {
    send_bytes(runtime_->pool, *group.holders, places.holder(source), from, places.holder(target), to,
               group.block_bytes);
  } else if (source != target && places.is_own(source)) {
    std::copy_n(from, cache.block_stride, to);
  }
}

void Executor::discard_block(int table, int block) {
  const Runtime::Entry entry(*runtime_, 0);
  const size_t stride = checked_cache(table, {block}).block_stride;
  const BlockPlaces places = plan_->cache_groups_[table].places();
  if (places.is_own(block)) cache_memory_[table].discard(places.place(block) * stride, stride);
}

CacheMemory Executor::cache_memory(std::optional<int> table) const {
  if (!table) return {state_memory_.data<uint32_t>(), size_t(num_states_), states_.slot_floats, plan_->state_planes_};
  const size_t stride = checked_cache(*table, {}).block_stride / sizeof(uint32_t);
  return {cache_memory_[*table].data<uint32_t>(), num_places(*table), stride, plan_->cache_groups_[*table].planes};
}

void Executor::copy_state(int from, int to) {
  if (from >= 0 && to >= 0 && from != to) std::copy_n(states_.at(from), states_.slot_floats, states_.at(to));
}

template <class Run, class WorkOf>
void Executor::count(const std::string& name, Run run, WorkOf work) {
  if (!profile_) return run();
  const auto started = std::chrono::steady_clock::now();
  const uint64_t num_barriers = runtime_->pool.num_barriers();
  run();
  (*profile_)[name].num_barriers += runtime_->pool.num_barriers() - num_barriers;
  (*profile_)[name].seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
  (*profile_)[name] += work();
}

void Executor::run_stage(Stage& stage, const Step& step) {
  count(stage.name, [&] { stage.run(step); }, [&] { return stage.work(); });
}

void Executor::run_stages(const Step& step, double seconds) {
  const auto body = progress_->stages;
  const auto started = std::chrono::steady_clock::now();
  const auto is_due = [&] {
    return seconds < INFINITY &&
           std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count() >= seconds;
  };
  for (auto next = body.begin(); next != body.end() && (next == body.begin() || !is_due());) {
    Stage* stage = next->get();
    const auto fused = plan_->fused_.find(stage);
    const bool is_fused = fused != plan_->fused_.end() && FusedAttention::pays(step);
    next += is_fused ? FusedAttention::kNumStages : 1;
    const auto reader = std::find_if(next, body.end(), [](const auto& one) { return !one->first_reads().empty(); });
    step.runtime.pool.read_ahead(reader == body.end() ? std::span<const ThreadPool::Bytes>()
                                                      : (*reader)->first_reads());
    run_stage(is_fused ? fused->second : *stage, step);
    progress_->stages = {next, body.end()};
  }
  step.runtime.pool.read_ahead({});
}

std::map<std::string, Work> Executor::take_profile(bool enabled) {
  const Runtime::Entry entry(*runtime_, 0);
  auto taken = std::exchange(profile_, std::nullopt).value_or(std::map<std::string, Work>());
  if (enabled) profile_.emplace();
  return taken;
}

std::pair<int, int> Executor::forward(std::vector<Chunk> chunks) {
  begin(std::move(chunks), false);
  resume(INFINITY);
  return own_rows_;
}

void Executor::begin(std::vector<Chunk> chunks, bool is_prelude) {
  const Runtime::Entry entry(*runtime_, 0);
  own_rows_ = {};
  progress_.reset();
  Progress step{std::move(chunks),          {}, {}, {}, is_prelude ? plan_->prelude_ : plan_->body_,
                states_.data && !is_prelude};
  for (const Chunk& chunk : step.chunks) {
    check(chunk);
    const size_t num_rows = step.rows.size() + chunk.token_ids.size();
    require(num_rows <= size_t(plan_->max_rows_), "no more rows than the plan has", num_rows);
    step.first_rows.push_back(static_cast<int>(step.rows.size()));
    for (int i = 0; i < static_cast<int>(chunk.token_ids.size()); ++i) step.rows.push_back({&chunk, i});
  }
  if (step.rows.empty()) return;
  slots_.clear();
  if (std::ranges::any_of(step.chunks, [](const Chunk& chunk) { return chunk.adapter_slot >= 0; })) {
    for (const Row& row : step.rows) slots_.push_back(row.chunk->adapter_slot);
  }
  for (const Chunk& chunk : step.has_states ? step.chunks : std::span<const Chunk>()) {
    if (chunk.start == 0) std::fill_n(states_.at(chunk.state_slot), states_.slot_floats, 0.0f);
    copy_state(chunk.state_source, chunk.state_slot);
  }
  const int num_shares = plan_->context_ ? plan_->context_->size : 1;
  for (int i = 0; i <= num_shares; ++i) step.bounds.push_back(static_cast<int>(step.rows.size() * i / num_shares));
  progress_ = std::move(step);  // which moves no chunk, so the rows still point to them
}

bool Executor::resume(double seconds) {
  const Runtime::Entry entry(*runtime_, 0);
  if (!progress_) return true;
  const auto& [chunks, rows, first_rows, bounds, stages, has_states] = *progress_;
  runtime_->pool.set_num_threads(runtime_->threads_for(static_cast<int>(rows.size())));
  const int share = plan_->context_ ? plan_->context_->index : 0;
  run_stages({*runtime_, caches_, states_, bounds[share], bounds[share + 1] - bounds[share], slots_, chunks, first_rows,
              rows, bounds},
             seconds);
  if (!stages.empty()) return false;
  for (const Chunk& chunk : has_states ? chunks : std::span<const Chunk>())
    copy_state(chunk.state_slot, chunk.state_snapshot);
  own_rows_ = {bounds[share], bounds[share + 1]};
  progress_.reset();
  return true;
}

std::pair<std::vector<float>, int> Executor::body_rows(int buffer) {
  const Runtime::Entry entry(*runtime_, 0);
  const Buffer& from = plan_->floats(checked_range(buffer, 0, plan_->num_body_buffers_ - 1, "buffers of the body"));
  std::vector<float> values;
  values.reserve(size_t(own_rows_.second - own_rows_.first) * from.width);
  for (int row = own_rows_.first; row < own_rows_.second; ++row)
    values.insert(values.end(), from.floats(row), from.floats(row) + from.width);
  return {std::move(values), from.width};
}

void Executor::run_tail(std::span<const Readout> readouts, const std::function<void(int, const float*, int)>& consume) {
  const Runtime::Entry entry(*runtime_, static_cast<int>(std::min<size_t>(readouts.size(), kMaxSize)));
  std::vector<int> rows;
  for (const Readout& readout : readouts) {
    const int row = rows.emplace_back(readout.row);
    require(plan_->output_ && row >= own_rows_.first && row < own_rows_.second, "a row of the latest step", row);
  }
  const int total = static_cast<int>(rows.size()), stride = turn().stride;
  for (int first = 0; first < total; first += plan_->max_tail_rows()) {
    const int num_rows = std::min(plan_->max_tail_rows(), total - first);
    std::vector<int> slots;
    for (int row = 0; row < num_rows && !slots_.empty(); ++row) slots.push_back(slots_[rows[first + row]]);
    const Turn own{(turn().first + stride - first % stride) % stride, stride};
    const Step step{.runtime = *runtime_,
                    .caches = caches_,
                    .states = states_,
                    .first_row = 0,
                    .num_rows = num_rows,
                    .slots = slots,
                    .taken = std::span(rows).subspan(first, num_rows),
                    .turn = own};
    for (const auto& stage : plan_->tail_) {
      bool screened = false;
      if (stage.get() == screened_stage_) {
        count(
            stage->name, [&] { screened = screen_->run(*runtime_, readouts.subspan(first, num_rows), slots); },
            [&] { return screened ? screen_->work() : Work(); });
      }
      if (!screened) run_stage(*stage, step);
    }
    const auto read_out = [&](int task, int thread) {
      const int row = own.first + task * stride;
      consume(first + row, plan_->output_->floats(row), thread);
    };
    const int num_tasks = (num_rows + stride - 1 - own.first) / stride;
    count("sampling", [&] { runtime_->pool.run(num_tasks, read_out); }, [] { return Work(); });
  }
}

Answers Executor::read_out(const std::vector<Readout>& readouts) {
  const int width = output_width();
  for (const Readout& readout : readouts) check_readout(readout, width);
  std::vector<size_t> offsets;  // of each answer's row, if it is one
  size_t num_floats = 0;
  for (size_t index = turn().first; index < readouts.size(); index += turn().stride) {
    offsets.push_back(num_floats);
    if (readouts[index].returns_row) num_floats += width;
  }
  Answers answers{std::vector<std::optional<Sample>>(offsets.size()), std::vector<float>(num_floats)};
  run_tail(readouts, [&](int index, const float* output, int thread) {
    const Readout& readout = readouts[index];
    const int answer = index / turn().stride;
    if (readout.returns_row) {
      std::copy_n(output, width, &answers.rows[offsets[answer]]);
    } else {
      answers.samples[answer] =
          read_logits(runtime_->kernels, output, width, readout, runtime_->scratch(thread, width));
    }
  });
  return answers;
}

}  // namespace headrace
