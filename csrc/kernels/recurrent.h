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

// Sums factors[i] * term(i) in four interleaved chains, which hides the multiplier's latency.
template <class Term>
HEADRACE_INLINE Floats dot_in_chains(const float* factors, int n, Term term) {
  Floats chains[4] = {splat(0), splat(0), splat(0), splat(0)};
  int i = 0;
  for (; i + 4 <= n; i += 4) {
    HEADRACE_UNROLL for (int c = 0; c < 4; ++c) chains[c] = fma(splat(factors[i + c]), term(i + c), chains[c]);
  }
  for (; i < n; ++i) chains[0] = fma(splat(factors[i]), term(i), chains[0]);
  return (chains[0] + chains[1]) + (chains[2] + chains[3]);
}

// The state's columns are independent, so each panel of 16 stays in L1 while all the tokens pass.
inline void gated_delta(const DeltaHead& head, const DeltaToken* tokens, int num_tokens) {
  const int key_dim = head.key_dim;
  for_each_vector(head.value_dim, [&](int column, int count) {
    float* state = head.state + size_t(column) * key_dim;
    for (int t = 0; t < num_tokens; ++t) {
      const DeltaToken token = tokens[t];
      const Floats decay = splat(token.decay);
      const Floats recalled = dot_in_chains(token.key, key_dim, [&](int i) { return load(state + i * kLanes); });
      const Floats delta = (load_first(token.value + column, count) - recalled * decay) * splat(token.beta);
      const Floats read = dot_in_chains(token.query, key_dim, [&](int i) {
        const Floats updated = fma(splat(token.key[i]), delta, load(state + i * kLanes) * decay);
        store(state + i * kLanes, updated);
        return updated;
      });
      store_first(token.out + column, read, count);
    }
  });
}

}  // namespace headrace::HEADRACE_ISA
