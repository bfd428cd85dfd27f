// Attention over spans of 128 absolute positions. A query's result for a span does not depend on the queries beside it,
// and spans merge in order, so chunking and threading cannot change a bit.
#pragma once

#include "kernels/attention_tiles.h"
#include "kernels/cache.h"
#include "kernels/matmul_float.h"
#include "kernels/rows.h"

namespace headrace::HEADRACE_ISA {

template <class Float>
struct Partial {
  Float *maxima, *sums, *outputs;
  int stride;

  Partial(Float* data, int num_queries, int head_dim)
      : maxima(data),
        sums(maxima + round_up(num_queries, kLanes)),
        outputs(sums + round_up(num_queries, kLanes)),
        stride(round_up(head_dim, kLanes)) {}
};

// Scores after a query's last key are stale slots or the future, and may be NaN.
HEADRACE_INLINE Floats visible_scores(const float* scores, int count) {
  return count == kLanes ? load(scores) : select(first_lanes(count), load(scores), splat(-kInfinity));
}

HEADRACE_INLINE float highest_score(const float* scores, int count) {
  // A finite floor, so that merging a span with no visible key changes no bit and makes no NaN.
  Floats peaks = splat(-3e38f);
  for_each_vector(count, [&](int i, int lanes) { peaks = max(visible_scores(scores + i, lanes), peaks); });
  return max_lanes(peaks);
}

// Replaces the first `count` scores by exp(score - peak), and returns their sum.
HEADRACE_INLINE float soften(float* scores, int count, float peak) {
  Floats sums = splat(0);
  for_each_vector(count, [&](int i, int lanes) {
    const Floats weights = exp(visible_scores(scores + i, lanes) - splat(peak));
    store(scores + i, weights);
    sums = sums + weights;
  });
  return sum_lanes(sums);
}

HEADRACE_INLINE void prefetch(const uint8_t* from, size_t num_bytes) {
  for (size_t i = 0; i < num_bytes; i += 64) __builtin_prefetch(from + i, 0, 2);
}

// So many queries read floats straight from the cache, and more share one widened copy. For the two to four tokens of
// a step with drafts, reading in place is 1.25 to 1.9 times as fast on Zen 5.
constexpr int kMaxQueriesInPlace = 64;

template <class Multiply>
HEADRACE_INLINE bool multiply_in_place(const Span& span, CacheFormat format, Multiply multiply) {
  if (span.num_tokens * span.group > kMaxQueriesInPlace || is_scaled(format.number)) return false;
  format.number == Number::float16 ? multiply(Half{}) : multiply(float{});
  return true;
}

// The keys that a span's token sees.
HEADRACE_INLINE int within_span(int key) { return key < 0 ? 0 : smaller(key, kSpanTokens); }
HEADRACE_INLINE int keys_begin(const Span& span, int token) {
  return within_span(span.keys.begin + token * span.keys.begin_step);
}
HEADRACE_INLINE int keys_end(const Span& span, int token) {
  return within_span(span.keys.end + token * span.keys.end_step);
}

inline void score_keys(const Span& span, int first_block, int end_block, float* scores, float* wide) {
  const int head_dim = span.head.head_dim, num_queries = span.num_tokens * span.group;
  const HeadLayout layout = layout_of(span.head);
  const auto in_place = [&]<class T>(T) {
    const KeyTile<T> tile{span.blocks + first_block,          layout.values, head_dim, num_queries, span.queries,
                          scores + first_block * kBlockTokens};
    run_float_tiles(tile, num_queries, end_block - first_block);
  };
  if (multiply_in_place(span, span.head.keys, in_place)) return;
  constexpr int kBlocksAtOnce = kHasManyRegisters ? kMaxStreams : 1;  // as many as a tile spans
  const size_t panel_floats = size_t(head_dim) * kLanes;
  for (int block = first_block; block < end_block; block += kBlocksAtOnce) {
    const int count = smaller(kBlocksAtOnce, end_block - block);
    for (int i = 0; i < count; ++i) {
      widen_keys(span.head, span.blocks[block + i], wide + i * panel_floats);
      prefetch(span.blocks[block + i] + layout.values, layout.end - layout.values);
    }
    multiply_panels<float>(
        {wide, panel_floats, head_dim, span.queries, size_t(head_dim), scores + block * kBlockTokens, kScoreStride},
        num_queries, count);
  }
}

inline void mix_values(const Span& span, int first_block, int end_block, const float* weights,
                       const Partial<float>& partial, float* wide) {
  constexpr size_t kPanelFloats = kSpanTokens * kLanes;
  const int num_panels = partial.stride / kLanes, num_queries = span.num_tokens * span.group,
            last = span.num_tokens - 1;
  const size_t key_bytes = layout_of(span.head).values;
  // Each token reads only its own keys' values: a zero weight would not hide another's infinity.
  const bool alike = keys_begin(span, 0) == keys_begin(span, last) && keys_end(span, 0) == keys_end(span, last);
  const int step = alike ? num_queries : span.group;
  const auto in_place = [&]<class T>(T) {
    for (int query = 0; query < num_queries; query += step) {
      const int token = query / span.group;
      const ValueTile<T> tile{span,
                              key_bytes,
                              keys_begin(span, token),
                              keys_end(span, token),
                              step,
                              weights + query * kScoreStride,
                              partial.outputs + query * partial.stride,
                              size_t(partial.stride)};
      run_float_tiles(tile, step, num_panels);
    }
  };
  if (multiply_in_place(span, span.head.values, in_place)) return;
  for (int block = first_block; block < end_block; ++block) {
    for (int panel = 0; panel < num_panels; ++panel) {
      widen_values(span.head, span.blocks[block], panel, wide + panel * kPanelFloats + block * kBlockTokens * kLanes);
    }
    if (span.upcoming[block]) prefetch(span.upcoming[block], key_bytes);
  }
  for (int query = 0; query < num_queries; query += step) {
    const int first = keys_begin(span, query / span.group), count = keys_end(span, query / span.group) - first;
    multiply_panels<float>({wide + first * kLanes, kPanelFloats, count, weights + query * kScoreStride + first,
                            kScoreStride, partial.outputs + query * partial.stride, size_t(partial.stride)},
                           step, num_panels);
  }
}

// The span's range must begin with its first key.
inline void hide_keys(const Span& span, int end_block, float* scores) {
  alignas(64) static constexpr uint32_t kBits[kLanes] = {1,   2,   4,    8,    16,   32,   64,    128,
                                                         256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
  for (int token = 0; token < span.num_tokens; ++token) {
    for (int block = 0; block < end_block; ++block) {
      const Mask is_seen = splat(0) < to_floats(splat_int(span.masks[token * kSpanBlocks + block]) & load_ints(kBits));
      for (int query = token * span.group; query < (token + 1) * span.group; ++query) {
        float* own = scores + query * kScoreStride + block * kBlockTokens;
        store(own, select(is_seen, load(own), splat(-kInfinity)));
      }
    }
  }
}

inline void attend_span(const Span& span, float* partial_data, float* scratch) {
  const int num_queries = span.num_tokens * span.group, first_block = keys_begin(span, 0) / kBlockTokens;
  const int end_block = ceil_div(keys_end(span, span.num_tokens - 1), kBlockTokens);
  const Partial partial(partial_data, num_queries, span.head.head_dim);
  float* scores = scratch;  // [num_queries][kScoreStride]
  float* wide = scratch + size_t(num_queries) * kScoreStride;
  score_keys(span, first_block, end_block, scores, wide);
  const auto for_each_query = [&](auto visit) {
    for (int token = 0; token < span.num_tokens; ++token) {
      const int first = keys_begin(span, token), count = keys_end(span, token) - first;
      for (int query = token * span.group; query < (token + 1) * span.group; ++query) {
        visit(query, scores + query * kScoreStride + first, count);
      }
    }
  };
  if (span.cap != 0)
    for_each_query([&](int, float* own, int count) { soft_cap(own, span.cap, round_up(count, kLanes), own); });
  if (span.masks) hide_keys(span, end_block, scores);
  // In two passes, so that no query's exponentials wait for its maximum.
  for_each_query([&](int query, float* own, int count) { partial.maxima[query] = highest_score(own, count); });
  for_each_query(
      [&](int query, float* own, int count) { partial.sums[query] = soften(own, count, partial.maxima[query]); });
  mix_values(span, first_block, end_block, scores, partial, wide);
}

inline void merge_partials(float* total_data, const float* partial_data, int num_queries, int head_dim) {
  const Partial total(total_data, num_queries, head_dim);
  const Partial next(partial_data, num_queries, head_dim);
  for_each_vector(num_queries, [&](int first, int count) {
    const Floats old_peak = load_first(total.maxima + first, count), next_peak = load_first(next.maxima + first, count);
    const Floats peak = max(old_peak, next_peak);
    float keep[kLanes], take[kLanes];
    store(keep, exp(old_peak - peak));
    store(take, exp(next_peak - peak));
    store(total.maxima + first, peak);
    store(total.sums + first,
          fma(load_first(next.sums + first, count), load(take), load_first(total.sums + first, count) * load(keep)));
    for (int i = 0; i < count; ++i) {
      float* to = total.outputs + (first + i) * total.stride;
      const float* from = next.outputs + (first + i) * next.stride;
      for (int dim = 0; dim < total.stride; dim += kLanes) {
        store(to + dim, fma(load(from + dim), splat(take[i]), load(to + dim) * splat(keep[i])));
      }
    }
  });
}

inline void finish_query(const float* total_data, int num_queries, int head_dim, int query, const float* sink,
                         float* out) {
  const Partial total(total_data, num_queries, head_dim);
  const float sunk = sink ? first_lane(exp(splat(*sink - total.maxima[query]))) : 0;
  const Floats inverse = splat(1.0f / (total.sums[query] + sunk));
  const float* from = total.outputs + query * total.stride;
  for_each_vector(head_dim, [&](int dim, int count) { store_first(out + dim, load(from + dim) * inverse, count); });
}

}  // namespace headrace::HEADRACE_ISA
