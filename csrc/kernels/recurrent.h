// The layers that carry a state from token to token. Prefill runs the same recurrence as decode, so chunks change no
// bit.
#pragma once

#include "kernels/vector_math.h"

namespace headrace::HEADRACE_ISA {

inline void convolve(const float* const* taps, const float* weights, size_t weight_stride, int num_taps, int n,
                     float* out) {
  for_each_vector(n, [&](int i, int count) {
    Floats sum = splat(0);
    for (int tap = 0; tap < num_taps; ++tap) {
      sum = fma(load_first(taps[tap] + i, count), load_first(weights + tap * weight_stride + i, count), sum);
    }
    store_first(out + i, sum, count);
  });
}

// For each panel, sums factors[i] * term(panel, i) in four interleaved chains, which hides the multiplier's latency.
template <int Panels, class Term>
HEADRACE_INLINE void dot_in_chains(const float* factors, int n, Floats (&sums)[Panels], Term term) {
  Floats chains[Panels][4];
  HEADRACE_UNROLL for (int p = 0; p < Panels; ++p) {
    HEADRACE_UNROLL for (int c = 0; c < 4; ++c) chains[p][c] = splat(0);
  }
  const auto add = [&](int chain, int i) __attribute__((always_inline)) {
    const Floats factor = splat(factors[i]);
    HEADRACE_UNROLL for (int p = 0; p < Panels; ++p) chains[p][chain] = fma(factor, term(p, i), chains[p][chain]);
  };
  int i = 0;
  for (; i + 4 <= n; i += 4) {
    HEADRACE_UNROLL for (int c = 0; c < 4; ++c) add(c, i + c);
  }
  for (; i < n; ++i) add(0, i);
  HEADRACE_UNROLL for (int p = 0; p < Panels; ++p) {
    sums[p] = (chains[p][0] + chains[p][1]) + (chains[p][2] + chains[p][3]);
  }
}

// Passes all the tokens through some panels of the state, from `column` on. Each panel has `count` columns.
template <int Panels, bool Corrects>
HEADRACE_INLINE void recur(const DeltaHead& head, int column, int count, const DeltaToken* tokens, int num_tokens) {
  const int key_dim = head.key_dim;
  float* state = head.state + size_t(column) * key_dim;
  const auto cell = [=](int panel, int i) { return state + (size_t(panel) * key_dim + i) * kLanes; };
  for (int t = 0; t < num_tokens; ++t) {
    const DeltaToken token = tokens[t];
    const Floats decay = splat(token.decay);
    Floats recalled[Panels], deltas[Panels], read[Panels];
    const auto value = [&](int p) { return load_first(token.value + column + p * kLanes, count); };
    if constexpr (Corrects) dot_in_chains(token.key, key_dim, recalled, [&](int p, int i) { return load(cell(p, i)); });
    HEADRACE_UNROLL for (int p = 0; p < Panels; ++p) {
      deltas[p] = (Corrects ? value(p) - recalled[p] * decay : value(p)) * splat(token.beta);
    }
    dot_in_chains(token.query, key_dim, read, [&](int p, int i) {
      const Floats updated = fma(splat(token.key[i]), deltas[p], load(cell(p, i)) * decay);
      store(cell(p, i), updated);
      return updated;
    });
    HEADRACE_UNROLL for (int p = 0; p < Panels; ++p) {
      store_first(token.out + column + p * kLanes, Corrects ? read[p] : fma(value(p), splat(head.skip), read[p]),
                  count);
    }
  }
}

// The state's columns are independent, so a few panels of 16 stay in L1 while all the tokens pass.
template <bool Corrects>
inline void recur_by_panels(const DeltaHead& head, const DeltaToken* tokens, int num_tokens) {
  int column = 0;
  if constexpr (kHasManyRegisters) {
    constexpr int kPanels = 4;  // which share each load of a key: on Zen 5, 1.25 times as fast as one
    for (; column + kPanels * kLanes <= head.value_dim; column += kPanels * kLanes) {
      recur<kPanels, Corrects>(head, column, kLanes, tokens, num_tokens);
    }
  }
  for_each_vector(head.value_dim - column,
                  [&](int i, int count) { recur<1, Corrects>(head, column + i, count, tokens, num_tokens); });
}

inline void recurrence(const DeltaHead& head, const DeltaToken* tokens, int num_tokens) {
  (head.corrects ? recur_by_panels<true> : recur_by_panels<false>)(head, tokens, num_tokens);
}

}  // namespace headrace::HEADRACE_ISA
