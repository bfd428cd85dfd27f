#pragma once

#include <functional>
#include <map>

#include "executor/head_screen.h"
#include "executor/plan.h"
#include "executor/sampler.h"

namespace headrace {

// A rank's results, in the order of its readouts.
struct Answers {
  std::vector<std::optional<Sample>> samples;  // none where the row itself was asked for
  std::vector<float> rows;                     // those rows, one after another
};

// All the blocks of one cache group, or all the states.
struct CacheMemory {
  uint32_t* data;
  size_t count, stride;
  std::span<const Plane> planes;  // in the order of their ops
};

// Runs a finished plan, and owns its cache and recurrent states.
class Executor {
 public:
  // `num_blocks` has a count for each block table.
  Executor(std::shared_ptr<Runtime> runtime, std::shared_ptr<Plan> plan, std::vector<int> num_blocks, int num_states,
           bool may_screen);

  // If the table's blocks are dealt, all their holders must call it.
  void copy_block(int table, int source, int target);
  // Gives a block's memory back to the system. The block may be used again, but has lost its contents.
  void discard_block(int table, int block);
  // Of a block table, or without one of the states. It may be read and written between steps. Of dealt blocks it
  // has this rank's, in their places.
  CacheMemory cache_memory(std::optional<int> table) const;

  // Runs the body. Rows are numbered through the chunks in order. Returns the first and the end of this rank's.
  std::pair<int, int> forward(std::vector<Chunk> chunks);
  // The same in parts, between which the runtime is free: begin(), and then resume() until it returns true. Each part
  // ends with the first stage that takes it beyond `seconds`. With `is_prelude` the prelude runs in place of the body.
  void begin(std::vector<Chunk> chunks, bool is_prelude);
  bool resume(double seconds);
  // A copy of this rank's rows of the latest step in a buffer of the body, and their width.
  std::pair<std::vector<float>, int> body_rows(int buffer);
  // Runs the tail on the readouts' rows. Of several tensor ranks, each answers for every nth.
  Answers read_out(const std::vector<Readout>& readouts);

  // Returns the work by stage name since the last call, and turns counting on or off.
  std::map<std::string, Work> take_profile(bool enabled);

  int output_width() const { return plan_->output_ ? plan_->output_->width : 1; }

 private:
  void check(const Chunk& chunk) const;
  void check_table(const Chunk& chunk, size_t index) const;
  const Cache& checked_cache(int table, std::initializer_list<int> blocks) const;
  size_t num_places(size_t table) const { return plan_->cache_groups_[table].places().num_places(num_blocks_[table]); }
  void copy_state(int from, int to);
  // Calls consume(index, output, thread) with the output for each of `readouts` that this rank answers for.
  void run_tail(std::span<const Readout> readouts, const std::function<void(int, const float*, int)>& consume);
  void find_screen();
  Turn turn() const { return plan_->tensor_ ? Turn{plan_->tensor_->index, plan_->tensor_->size} : Turn(); }
  void run_stages(const Step& step, double seconds);
  void run_stage(Stage& stage, const Step& step);
  // Calls run(), and if a profile is being taken, counts its time and work() under `name`.
  template <class Run, class WorkOf>
  void count(const std::string& name, Run run, WorkOf work);

  const std::shared_ptr<Runtime> runtime_;
  const std::shared_ptr<Plan> plan_;
  const std::vector<int> num_blocks_;
  const int num_states_;
  std::vector<Mapping> cache_memory_;
  std::vector<Cache> caches_;
  Mapping state_memory_;
  States states_{};
  // A step that has been begun.
  struct Progress {
    std::vector<Chunk> chunks;
    std::vector<Row> rows;
    std::vector<int> first_rows, bounds;             // of each chunk, and of the context ranks
    std::span<const std::unique_ptr<Stage>> stages;  // that are still to run
    bool has_states;
  };
  std::optional<Progress> progress_;
  std::pair<int, int> own_rows_{};  // of the latest step
  std::vector<int> slots_;          // likewise
  const Stage* screened_stage_ = nullptr;
  std::optional<HeadScreen> screen_;
  std::optional<std::map<std::string, Work>> profile_;
};

}  // namespace headrace
