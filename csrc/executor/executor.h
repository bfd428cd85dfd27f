#pragma once

#include "executor/plan.h"
#include "executor/sampler.h"

namespace headrace {

// Runs a finished plan, and owns its cache and recurrent states.
class Executor {
 public:
  Executor(std::shared_ptr<Runtime> runtime, std::shared_ptr<Plan> plan, int num_blocks, int num_states);

  // Runs the body. Rows are numbered through the chunks in order.
  void forward(const std::vector<Chunk>& chunks);
  // These run the tail on rows of the latest forward().
  std::vector<Sample> sample(const std::vector<Readout>& readouts);
  std::vector<float> read(const std::vector<int>& rows);

  int output_width() const { return plan_->output_->width; }

 private:
  void check(const Chunk& chunk) const;
  void copy_state(int from, int to);
  // Calls consume(first, count) when the output buffer holds rows[first ... first + count).
  void run_tail(const std::vector<int>& rows, const std::function<void(int, int)>& consume);

  const std::shared_ptr<Runtime> runtime_;
  const std::shared_ptr<Plan> plan_;
  const int num_blocks_, num_states_;
  Mapping cache_memory_, state_memory_;
  Cache cache_;
  States states_{};
  int num_rows_ = 0;
};

}  // namespace headrace
