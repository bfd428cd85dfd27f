#pragma once

#include "executor/plan.h"
#include "executor/sampler.h"

namespace headrace {

// Runs a finished plan, and owns its cache.
class Executor {
 public:
  Executor(std::shared_ptr<Runtime> runtime, std::shared_ptr<Plan> plan, int num_blocks);

  // Runs the body. Rows are numbered through the chunks in order.
  void forward(const std::vector<Chunk>& chunks);
  // These run the tail on rows of the latest forward().
  std::vector<Sample> sample(const std::vector<Readout>& readouts);
  std::vector<float> read(const std::vector<int>& rows);

  int output_width() const { return plan_->output_->width; }

 private:
  // Calls consume(first, count) when the output buffer holds rows[first ... first + count).
  void run_tail(const std::vector<int>& rows, const std::function<void(int, int)>& consume);

  const std::shared_ptr<Runtime> runtime_;
  const std::shared_ptr<Plan> plan_;
  const int num_blocks_;
  Mapping cache_memory_;
  Cache cache_;
  int num_rows_ = 0;
};

}  // namespace headrace
