// The stages of linear-attention layers. Each keeps its part of a sequence's state at `offset` floats into the slot.
#pragma once

#include "executor/stage.h"

namespace headrace {

// Each channel is a weighted sum of its last few values. The state is the earlier ones, as [tap][channel].
class ConvolutionStage : public Stage {
 public:
  static constexpr int kMaxTaps = 16;

  // `weights` is [tap][channel], the oldest tap first.
  ConvolutionStage(const Buffer& x, std::vector<float> weights, const Buffer& out, size_t offset);

  size_t state_floats() const { return size_t(num_taps_ - 1) * x_.stride; }
  Plane plane() const { return {offset_, size_t(x_.width), 1, size_t(num_taps_ - 1), x_.stride}; }
  void run(const Step& step) override;

 private:
  const Buffer &x_, &out_;
  const std::vector<float> weights_;
  const int num_taps_;
  const size_t offset_;
};

// With write gates it is the gated delta rule, and without them Mamba-2's state space.
class RecurrenceStage : public Stage {
 public:
  struct Inputs {
    const Buffer &queries, &keys, &values, &decay_gates, *write_gates;
  };
  // One value for each value head. Only a state space has skips.
  struct Weights {
    std::vector<float> log_rates, gate_biases, skips;
  };

  RecurrenceStage(Inputs inputs, int key_dim, Weights weights, const Buffer& out, size_t offset);

  size_t state_floats() const { return num_heads_ * head_floats(); }
  Plane plane() const { return {offset_, size_t(num_heads_), head_floats(), head_floats(), 1}; }
  void run(const Step& step) override;

 private:
  size_t head_floats() const { return size_t(key_dim_) * round_up(value_dim_, kLanes); }

  const Inputs in_;
  const Buffer& out_;
  const int num_heads_, key_dim_, value_dim_;
  std::vector<double> rates_;
  const Weights weights_;
  const size_t offset_;
};

}  // namespace headrace
