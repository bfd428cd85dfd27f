#pragma once

#include "executor/head_screen.h"
#include "executor/plan.h"
#include "executor/sampler.h"

namespace headrace {

// Runs a finished plan, and owns its cache and recurrent states.
class Executor {
 public:
  Executor(std::shared_ptr<Runtime> runtime, std::shared_ptr<Plan> plan, int num_blocks, int num_states,
           bool may_screen);

  // Runs the body. Rows are numbered through the chunks in order.
  void forward(const std::vector<Chunk>& chunks);
  // These run the tail on rows of the latest forward().
  std::vector<Sample> sample(const std::vector<Readout>& readouts);
  std::vector<float> read(const std::vector<int>& rows);

  // Returns the work by stage name since the last call, and turns counting on or off.
  std::map<std::string, Work> take_profile(bool enabled);

  int output_width() const { return plan_->output_->width; }

 private:
  void check(const Chunk& chunk) const;
  void copy_state(int from, int to);
  // Calls consume(first, count) when the output buffer holds rows[first ... first + count).
  // `readouts`, if they are given, are all that the output is needed for.
  void run_tail(const std::vector<int>& rows, std::span<const Readout> readouts,
                const std::function<void(int, int)>& consume);
  void run_stage(Stage& stage, const Step& step);
  // Calls run(), and if a profile is being taken, counts its time and work() under `name`.
  template <class Run, class WorkOf>
  void count(const std::string& name, Run run, WorkOf work);

  const std::shared_ptr<Runtime> runtime_;
  const std::shared_ptr<Plan> plan_;
  const int num_blocks_, num_states_;
  Mapping cache_memory_, state_memory_;
  Cache cache_;
  States states_{};
  int num_rows_ = 0;
  std::optional<HeadScreen> screen_;
  std::optional<std::map<std::string, Work>> profile_;
};

}  // namespace headrace
