// From one row of logits to a token. backends/reference/sampler.py is the twin.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "kernels/kernels.h"

namespace headrace {

// One sequence's settings.
struct Sampling {
  float temperature;  // 0 is greedy
  int top_k;          // 0 is off
  float top_p;
  float min_p;
  float repetition_penalty;
  float presence_penalty;
  float frequency_penalty;
  std::vector<std::pair<int, float>> logit_bias;
  uint64_t seed;
  int sample_index;
};

// What to take from one row: a sample, or else the score of a given token.
struct Readout {
  int row;
  int num_logprobs;  // alternatives to report, or -1 for no logprobs at all
  int target_id;     // the token to score, if there is no `sampling`
  std::optional<Sampling> sampling;
  int position;              // of the token being chosen
  std::vector<int> history;  // the prompt and then the output, if a penalty needs them
  int num_prompt_tokens;
  std::vector<int> banned_ids;
  std::vector<uint8_t> mask;  // if not empty, a bit for each token that is allowed
};

struct Sample {
  static constexpr int kNotFinite = -1;
  static constexpr int kNoCandidate = -2;

  int token_id;  // or one of the above
  float logprob = 0;
  int rank = 0;
  std::vector<std::pair<int, float>> top{};  // the best first, and of equals the lowest id
};

void check_readout(const Readout& readout, int vocab_size);

// `scratch` holds vocab_size floats.
Sample read_logits(const Kernels& kernels, const float* logits, int vocab_size, const Readout& readout, float* scratch);

// The logits under a sampling readout's biases, penalties and bans: in `scratch`, if there are any.
const float* adjusted(const Readout& readout, const float* logits, int vocab_size, float* scratch);

}  // namespace headrace
