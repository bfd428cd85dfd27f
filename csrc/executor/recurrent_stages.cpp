#include "executor/recurrent_stages.h"

#include <algorithm>
#include <climits>
#include <utility>

#include "executor/scalar_math.h"

namespace headrace {

constexpr int kTaskChannels = 512;
constexpr int kTokensAtOnce = 64;  // their keys and queries stay in L2 for all of a head's panels

static int for_all_chunks(const Step& step, int num_tasks) {
  require(step.chunks.size() <= size_t(INT_MAX / num_tasks), "fewer chunks in a step", step.chunks.size());
  return static_cast<int>(step.chunks.size()) * num_tasks;
}

ConvolutionStage::ConvolutionStage(const Buffer& x, std::vector<float> weights, const Buffer& out, size_t offset)
    : x_(x),
      out_(out),
      weights_(std::move(weights)),
      num_taps_(static_cast<int>(weights_.size() / x.width)),
      offset_(offset) {
  require(&x != &out && weights_.size() % x.width == 0 && num_taps_ >= 1 && num_taps_ <= kMaxTaps,
          "1 to 16 taps for each channel");
}

void ConvolutionStage::run(const Step& step) {
  const int num_parts = ceil_div(x_.width, kTaskChannels), num_kept = num_taps_ - 1;
  step.runtime.pool.run(for_all_chunks(step, num_parts), [&](int task, int) {
    const Chunk& chunk = step.chunks[task / num_parts];
    const int channel = task % num_parts * kTaskChannels, width = std::min(kTaskChannels, x_.width - channel);
    const int first_row = step.first_rows[task / num_parts], num_tokens = static_cast<int>(chunk.token_ids.size());
    float* kept = num_kept ? step.states.at(chunk.state_slot) + offset_ + channel : nullptr;
    const auto input = [&](int token) {
      return token < 0 ? kept + (num_kept + token) * x_.stride : x_.floats(first_row + token) + channel;
    };
    for (int token = 0; token < num_tokens; ++token) {
      const float* taps[kMaxTaps];
      for (int tap = 0; tap < num_taps_; ++tap) taps[tap] = input(token - num_kept + tap);
      step.runtime.kernels.convolve(taps, &weights_[channel], x_.width, num_taps_, width,
                                    out_.floats(first_row + token) + channel);
    }
    for (int i = 0; i < num_kept && chunk.num_certain(); ++i) {
      std::copy_n(input(chunk.num_certain() - num_kept + i), width, kept + i * x_.stride);
    }
  });
}

RecurrenceStage::RecurrenceStage(Inputs inputs, int key_dim, Weights weights, const Buffer& out, size_t offset)
    : in_(inputs),
      out_(out),
      num_heads_(in_.decay_gates.width),
      key_dim_(checked_size(key_dim)),
      value_dim_(in_.values.width / num_heads_),
      weights_(std::move(weights)),
      offset_(offset) {
  require(in_.values.width % num_heads_ == 0 && in_.keys.width % key_dim == 0 &&
              num_heads_ % (in_.keys.width / key_dim) == 0,
          "whole groups of whole heads");
  const size_t count = num_heads_;
  require(weights_.log_rates.size() == count && weights_.gate_biases.size() == count &&
              weights_.skips.size() == (in_.write_gates ? 0 : count),
          "a rate, a bias, and a write gate or a skip for each head");
  for (const float log_rate : weights_.log_rates) rates_.push_back(exponential(log_rate));
}

void RecurrenceStage::run(const Step& step) {
  const int group = num_heads_ / (in_.keys.width / key_dim_);
  step.runtime.pool.run(for_all_chunks(step, num_heads_), [&](int task, int thread) {
    const Chunk& chunk = step.chunks[task / num_heads_];
    const int head = task % num_heads_, key_column = head / group * key_dim_, value_column = head * value_dim_;
    DeltaHead state{step.states.at(chunk.state_slot) + offset_ + head * head_floats(), key_dim_, value_dim_,
                    in_.write_gates != nullptr, in_.write_gates ? 0 : weights_.skips[head]};
    const int end = step.first_rows[task / num_heads_] + static_cast<int>(chunk.token_ids.size());
    const int first_draft = end - chunk.num_drafts;
    for (int row = step.first_rows[task / num_heads_]; row < end;) {
      if (row == first_draft) {
        float* copy = step.runtime.scratch(thread, head_floats());
        std::copy_n(std::exchange(state.state, copy), head_floats(), copy);
      }
      DeltaToken tokens[kTokensAtOnce];
      int count = 0;
      for (const int stop = row < first_draft ? first_draft : end; count < kTokensAtOnce && row < stop;
           ++count, ++row) {
        const double length = softplus(in_.decay_gates.floats(row)[head] + weights_.gate_biases[head]);
        const double decay = exponential(-rates_[head] * length);
        const double beta = in_.write_gates ? 1 / (1 + exponential(-in_.write_gates->floats(row)[head])) : length;
        tokens[count] = {in_.queries.floats(row) + key_column,
                         in_.keys.floats(row) + key_column,
                         in_.values.floats(row) + value_column,
                         out_.floats(row) + value_column,
                         decay < 1e-20 ? 0.0f : static_cast<float>(decay),  // keeps slow subnormals out of the state
                         static_cast<float>(beta)};
      }
      step.runtime.kernels.recurrence(state, tokens, count);
    }
  });
}

}  // namespace headrace
