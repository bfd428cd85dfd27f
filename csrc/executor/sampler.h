// From one row of logits to a token. backends/reference/sampler.py is the twin.
#pragma once

#include <cstdint>
#include <optional>
#include <tuple>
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

// What a sample reports of its token and the alternatives.
struct LogprobsMode {
  bool is_processed = false;  // by the adjustments, the temperature and the filters
  bool is_logits = false;     // which are not normalised
};

// What to take from one row: the row itself, a sample, or else the score of a given token.
struct Readout {
  int row;
  bool returns_row = false;
  int num_logprobs = -1;                 // alternatives to report, or -1 for no logprobs at all
  std::vector<int> logprob_token_ids{};  // further tokens to report, if there are logprobs
  LogprobsMode logprobs_mode{};
  int target_id = 0;  // the token to score, if there is no `sampling`
  std::optional<Sampling> sampling{};
  int position = 0;            // of the token being chosen
  std::vector<int> history{};  // the prompt and then the output, if a penalty needs them
  int num_prompt_tokens = 0;
  std::vector<int> banned_ids{};
  std::vector<uint8_t> mask{};  // if not empty, a bit for each token that is allowed
};

struct Sample {
  static constexpr int kNotFinite = -1;
  static constexpr int kNoCandidate = -2;

  int token_id;  // or one of the above
  float logprob = 0;
  int rank = 0;
  std::vector<std::pair<int, float>> top{};           // the best first, and of equals the lowest id
  std::vector<std::tuple<int, float, int>> listed{};  // the id, logprob and rank of each of logprob_token_ids
};

void check_readout(const Readout& readout, int vocab_size);

// `scratch` holds vocab_size floats. If a logits processor has made `edited` from the logits, the token is chosen
// from those.
Sample read_logits(const Kernels& kernels, const float* logits, int vocab_size, const Readout& readout, float* scratch,
                   const float* edited = nullptr);

// The logits under a sampling readout's biases, penalties and bans: in `scratch`, if there are any.
const float* adjusted(const Readout& readout, const float* logits, int vocab_size, float* scratch);

}  // namespace headrace
