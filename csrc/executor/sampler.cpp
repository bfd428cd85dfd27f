#include "executor/sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "executor/scalar_math.h"
#include "runtime/checks.h"

namespace headrace {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLargest = std::numeric_limits<float>::max();

// The threshold that lets `value` itself through a strict comparison.
float just_below(float value) { return std::nextafter(value, -kInfinity); }

// The `count` largest values above `floor` with their ids, the best first.
std::vector<std::pair<int, float>> largest(const Kernels& kernels, const float* x, int n, int count, float floor) {
  const auto better = [](const auto& a, const auto& b) {
    return a.second != b.second ? a.second > b.second : a.first < b.first;
  };
  std::vector<std::pair<int, float>> best;
  if (count == 0) return best;
  const auto trim = [&] {
    std::nth_element(best.begin(), best.begin() + count - 1, best.end(), better);
    best.resize(count);
    floor = best.back().second;
  };
  for (int i = 0; (i = kernels.find_above(x, i, n, floor)) < n; ++i) {
    best.emplace_back(i, x[i]);
    if (best.size() == 2 * size_t(count)) trim();
  }
  if (best.size() > size_t(count)) trim();
  std::ranges::sort(best, better);
  return best;
}

// Calls visit(token, count) for each distinct token.
template <class Visit>
void for_each_distinct(std::vector<int> tokens, Visit visit) {
  std::ranges::sort(tokens);
  for (size_t begin = 0, end = 0; begin < tokens.size(); begin = end) {
    while (end < tokens.size() && tokens[end] == tokens[begin]) ++end;
    visit(tokens[begin], static_cast<float>(end - begin));
  }
}

void apply_mask(const std::vector<uint8_t>& mask, float* logits, int n) {
  for (int first = 0; first < n; first += 8) {
    const uint8_t allowed = mask[first / 8];
    if (allowed == 0xff) continue;
    for (int i = 0; i < std::min(8, n - first); ++i)
      logits[first + i] = allowed >> i & 1 ? logits[first + i] : -kInfinity;
  }
}

void adjust(const Readout& readout, float* logits, int n) {
  const Sampling& sampling = *readout.sampling;
  for (const auto& [token, bias] : sampling.logit_bias) logits[token] += bias;
  if (const float penalty = sampling.repetition_penalty; penalty != 1) {
    for_each_distinct(readout.history, [&](int token, float) {
      logits[token] =
          std::clamp(logits[token] > 0 ? logits[token] / penalty : logits[token] * penalty, -kLargest, kLargest);
    });
  }
  if (!readout.history.empty()) {
    for_each_distinct({readout.history.begin() + readout.num_prompt_tokens, readout.history.end()},
                      [&](int token, float count) {
                        logits[token] -= sampling.frequency_penalty * count + sampling.presence_penalty;
                      });
  }
  for (const int token : readout.banned_ids) logits[token] = -kInfinity;
  if (!readout.mask.empty()) apply_mask(readout.mask, logits, n);
}

uint64_t scramble(uint64_t bits) {
  bits += 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

// The token above the threshold with the largest weight / exponential noise: a draw in proportion to weight.
int race(const Kernels& kernels, const float* weights, int n, float threshold, NoiseKey key) {
  int winner = Sample::kNoCandidate;
  double best = 0;
  for (int i = 0; (i = kernels.find_contender(weights, i, n, threshold, static_cast<float>(best), key)) < n; ++i) {
    const uint32_t bits = noise_bits(static_cast<uint32_t>(i), key, [](uint32_t c) { return c; });
    const double score = weights[i] / exponential_from_uniform((bits + 0.5) * 0x1p-31);
    if (score > best) {
      best = score;
      winner = i;
    }
  }
  return winner;
}

// The weight that a token must exceed to pass min_p and top_k.
float weight_threshold(const Kernels& kernels, const float* weights, int n, const Sampling& sampling) {
  const float threshold = std::max(0.0f, just_below(sampling.min_p));
  if (sampling.top_k <= 0 || sampling.top_k >= n) return threshold;
  return just_below(largest(kernels, weights, n, sampling.top_k, threshold).back().second);
}

int draw(const Kernels& kernels, const float* logits, int n, float peak, const Readout& readout, float* weights) {
  const Sampling& sampling = *readout.sampling;
  kernels.exponentiate(logits, n, peak, sampling.temperature, weights);  // the best weighs exactly 1
  const float threshold = weight_threshold(kernels, weights, n, sampling);
  const uint64_t bits = scramble(scramble(scramble(sampling.seed) + sampling.sample_index) + readout.position);
  const NoiseKey key{static_cast<uint32_t>(bits), static_cast<uint32_t>(bits >> 32)};
  int token = race(kernels, weights, n, threshold, key);
  if (sampling.top_p >= 1) return token;
  // No sort: a winner outside the nucleus rules out every token no heavier than itself, and the same race is rerun.
  const float nucleus = sampling.top_p * kernels.sum_above(weights, n, threshold);
  while (kernels.sum_above(weights, n, weights[token]) >= nucleus)
    token = race(kernels, weights, n, weights[token], key);
  return token;
}

// The weight that a token must exceed to lie in the nucleus, by the same test as draw() makes of its winner.
// Positive floats are ordered as their bits are, so it bisects those.
float nucleus_threshold(const Kernels& kernels, const float* weights, int n, float threshold, float top_p) {
  const float nucleus = top_p * kernels.sum_above(weights, n, threshold);
  uint32_t outside = std::bit_cast<uint32_t>(threshold), inside = std::bit_cast<uint32_t>(1.0f);
  while (outside + 1 < inside) {
    const uint32_t middle = outside + (inside - outside) / 2;
    (kernels.sum_above(weights, n, std::bit_cast<float>(middle)) >= nucleus ? outside : inside) = middle;
  }
  return std::bit_cast<float>(outside);
}

// The logits that the token is drawn from: adjusted, divided by the temperature, and -infinity where a filter applies.
std::vector<float> processed_logits(const Kernels& kernels, const float* given, int n, const Readout& readout,
                                    float* weights) {
  const Sampling& sampling = *readout.sampling;
  std::vector<float> logits(given, given + n);
  adjust(readout, logits.data(), n);
  if (sampling.temperature == 0) return logits;
  kernels.exponentiate(logits.data(), n, kernels.maximum(logits.data(), n), sampling.temperature, weights);
  float threshold = weight_threshold(kernels, weights, n, sampling);
  if (sampling.top_p < 1) threshold = nucleus_threshold(kernels, weights, n, threshold, sampling.top_p);
  // A weight may have vanished although no filter rules its token out. Tokens from this logit up are kept anyway.
  float least = sampling.min_p > 0 || sampling.top_p < 1 ? kInfinity : -kLargest;
  if (least < 0 && sampling.top_k > 0 && sampling.top_k < n) {
    least = largest(kernels, logits.data(), n, sampling.top_k, -kInfinity).back().second;
  }
  for (int i = 0; i < n; ++i) {
    const bool is_kept = weights[i] > threshold || logits[i] >= least;
    logits[i] = is_kept ? std::clamp(logits[i] / sampling.temperature, -kLargest, kLargest) : -kInfinity;
  }
  return logits;
}

int choose(const Kernels& kernels, const float* logits, int n, float peak, const Readout& readout, float* scratch) {
  if (adjusted(readout, logits, n, scratch) == scratch) {
    logits = scratch;
    peak = kernels.maximum(logits, n);
  }
  if (!std::isfinite(peak)) return Sample::kNoCandidate;
  if (readout.sampling->temperature == 0) return kernels.find_above(logits, 0, n, just_below(peak));
  return draw(kernels, logits, n, peak, readout, scratch);
}

Sample scored(const Kernels& kernels, int token, const float* logits, int n, float peak, const Readout& readout,
              float* scratch) {
  const double log_total =
      readout.logprobs_mode.is_logits ? 0 : peak + logarithm(kernels.exponentiate(logits, n, peak, 1, scratch));
  const auto logprob = [&](int id) { return static_cast<float>(logits[id] - log_total); };
  const auto rank = [&](int id) { return 1 + kernels.count_above(logits, n, logits[id]); };
  Sample sample{token, logprob(token), rank(token), largest(kernels, logits, n, readout.num_logprobs, -kInfinity)};
  for (auto& [id, value] : sample.top) value = logprob(id);
  for (const int id : readout.logprob_token_ids) sample.listed.emplace_back(id, logprob(id), rank(id));
  return sample;
}

}  // namespace

const float* adjusted(const Readout& readout, const float* logits, int vocab_size, float* scratch) {
  if (readout.sampling->logit_bias.empty() && readout.history.empty() && readout.banned_ids.empty() &&
      readout.mask.empty())
    return logits;
  std::copy_n(logits, vocab_size, scratch);
  adjust(readout, scratch, vocab_size);
  return scratch;
}

void check_readout(const Readout& readout, int vocab_size) {
  require(readout.num_logprobs >= -1, "a count of logprobs", readout.num_logprobs);
  check_indices(readout.logprob_token_ids, vocab_size, "token ids");
  if (!readout.sampling) return check_indices({&readout.target_id, 1}, vocab_size, "token ids");
  const Sampling& sampling = *readout.sampling;
  check_indices(readout.history, vocab_size, "token ids");
  check_indices(readout.banned_ids, vocab_size, "token ids");
  for (const auto& [token, bias] : sampling.logit_bias) checked_range(token, 0, vocab_size - 1, "token ids");
  require(readout.history.empty() || size_t(readout.num_prompt_tokens) <= readout.history.size(),
          "a count of prompt tokens that the history has", readout.num_prompt_tokens);
  require(sampling.temperature == 0 || (sampling.temperature >= 1e-30f && sampling.temperature <= 1e30f),
          "a temperature of 0, or from 1e-30 to 1e30", sampling.temperature);
  require(readout.mask.empty() || readout.mask.size() * 8 >= size_t(vocab_size), "a mask bit for each token",
          readout.mask.size() * 8);
  require(sampling.top_p > 0, "a top_p above 0", sampling.top_p);
  require(sampling.min_p <= 1, "a min_p of at most 1", sampling.min_p);
  // A negative one would reverse the order of logits, on which the head's screen relies.
  require(sampling.repetition_penalty >= 0, "a repetition_penalty of at least 0", sampling.repetition_penalty);
}

Sample read_logits(const Kernels& kernels, const float* logits, int vocab_size, const Readout& readout, float* scratch,
                   const float* edited) {
  const float peak = kernels.maximum(logits, vocab_size);
  if (!std::isfinite(peak)) return {Sample::kNotFinite};
  const float* source = edited ? edited : logits;
  const float source_peak = edited ? kernels.maximum(edited, vocab_size) : peak;
  const int token =
      readout.sampling ? choose(kernels, source, vocab_size, source_peak, readout, scratch) : readout.target_id;
  if (token < 0 || readout.num_logprobs < 0) return {token};
  if (!readout.sampling || !readout.logprobs_mode.is_processed) {
    return scored(kernels, token, logits, vocab_size, peak, readout, scratch);
  }
  const std::vector<float> processed = processed_logits(kernels, source, vocab_size, readout, scratch);
  const float processed_peak = kernels.maximum(processed.data(), vocab_size);
  return scored(kernels, token, processed.data(), vocab_size, processed_peak, readout, scratch);
}

}  // namespace headrace
