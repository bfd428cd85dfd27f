// A few queries against keys and values as they lie in the cache. Each sum has FloatTile's order, so its bits.
#pragma once

#include "kernels/scaled.h"
#include "kernels/tiling.h"

namespace headrace::HEADRACE_ISA {

// A panel is a block of 16 keys.
template <class T>
struct KeyTile {
  const uint8_t* const* blocks;
  size_t values_offset;
  int head_dim, num_queries;
  const float* queries;
  float* scores;

  void prepare(int, int) const {}

  template <int Rows, int Streams>
  __attribute__((noinline)) void run(int row, int panel, int spacing) const {
    Accumulators<Rows, Streams> sums;
    const Lookahead ahead(row, Rows, num_queries, head_dim, kLanes * sizeof(T));
    const float* factors = queries + row * head_dim;
    for (int dim = 0; dim < head_dim; ++dim) {
      HEADRACE_UNROLL for (int s = 0; s < Streams; ++s) {
        const uint8_t* block = blocks[panel + s * spacing];
        ahead.fetch(block + values_offset, dim);
        sums.add(s, load_vector<T>(block, dim), factors + dim, head_dim);
      }
    }
    sums.put(scores + row * kScoreStride + panel * kLanes, kScoreStride, spacing);
  }
};

// A panel is 16 dimensions of the span's values [begin, end).
template <class T>
struct ValueTile {
  const Span& span;
  size_t values_offset;
  int begin, end, num_queries;
  const float* weights;
  float* out;
  size_t out_stride;

  void prepare(int, int) const {}

  template <int Rows, int Streams>
  __attribute__((noinline)) void run(int row, int panel, int spacing) const {
    Accumulators<Rows, Streams> sums;
    const Lookahead ahead(row, Rows, num_queries, kBlockTokens, kLanes * sizeof(T));
    constexpr size_t kPanelBytes = kBlockTokens * kLanes * sizeof(T);
    for (int block = begin / kBlockTokens, key = begin; key < end; ++block) {
      const uint8_t* values = span.blocks[block] + values_offset + panel * kPanelBytes;
      const uint8_t* next = span.upcoming[block] ? span.upcoming[block] + panel * kPanelBytes : values;
      const float* factors = weights + row * kScoreStride + block * kBlockTokens;
      const int num_slots = smaller(kBlockTokens, end - block * kBlockTokens);
      for (int slot = key % kBlockTokens; slot < num_slots; ++slot) {
        HEADRACE_UNROLL for (int s = 0; s < Streams; ++s) {
          ahead.fetch(next + s * spacing * kPanelBytes, slot);
          sums.add(s, load_vector<T>(values + s * spacing * kPanelBytes, slot), factors + slot, kScoreStride);
        }
      }
      key = (block + 1) * kBlockTokens;
    }
    sums.put(out + row * out_stride + panel * kLanes, out_stride, spacing);
  }
};

}  // namespace headrace::HEADRACE_ISA
