// The kernels' data layouts, and the table through which the executor calls one instruction set's copy of them.
// A kernel runs on one thread, allocates nothing and trusts its arguments.
#pragma once

#include "kernels/formats.h"

namespace headrace {

enum class Activation { silu, gelu, gelu_tanh, relu, sigmoid, tanh, quick_gelu, log, signed_sqrt };

// A gated MLP's inner values are g * sigmoid(alpha * g) * (u + 1), with g at most `limit` and u within it.
struct Clamp {
  float limit, alpha;
};

// ---- Attention ----
constexpr int kBlockTokens = 16;
constexpr int kSpanTokens = 128;
constexpr int kScoreStride = kSpanTokens + kLanes;  // room for a whole vector from any key
constexpr int kSpanBlocks = kSpanTokens / kBlockTokens;

struct CacheFormat {
  Number number;    // float32, float16, float8 or int8
  float scale = 0;  // of an 8-bit number; 0 gives each token's head the scale that fits it
};
struct HeadShape {
  CacheFormat keys, values;
  int head_dim;
};

// One KV head of one cache block: keys as [dim][16 tokens], then values as [dim / 16][16 tokens][16].
// 8-bit keys and values are each followed by 16 float32 scales.
struct HeadLayout {
  size_t key_scales, values, value_scales, end;
};
static constexpr size_t vector_bytes(Number number, int count) {
  return size_t(count) * kLanes * bit_width(number) / 8;
}
static constexpr HeadLayout layout_of(HeadShape head) {
  const size_t key_scales = vector_bytes(head.keys.number, head.head_dim);
  const size_t values = key_scales + vector_bytes(Number::float32, is_scaled(head.keys.number));
  const size_t value_scales = values + vector_bytes(head.values.number, round_up(head.head_dim, kLanes));
  return {key_scales, values, value_scales,
          value_scales + vector_bytes(Number::float32, is_scaled(head.values.number))};
}

// Token t sees the keys [begin + t * begin_step, end + t * end_step) of a span, as far as they lie inside it.
struct KeyRange {
  int begin, begin_step, end, end_step;
};

// Consecutive tokens' queries for one KV head, against one span of its keys.
struct Span {
  HeadShape head;
  const float* queries;  // [num_tokens * group][head_dim], already scaled
  int num_tokens;
  int group;  // query heads to a KV head
  KeyRange keys;
  const uint8_t* blocks[kSpanBlocks];
  const uint8_t* upcoming[kSpanBlocks];  // blocks to prefetch, or null
  float cap = 0;                         // a soft cap on the scores, if not 0
  const uint16_t* masks = nullptr;       // if any, [num_tokens][kSpanBlocks]: a bit for each key in range that is seen
};

// An unnormalised softmax over some spans: maxima [n], sums [n], outputs [n][head_dim], all rounded up to 16.
static constexpr size_t partial_floats(int num_queries, int head_dim) {
  return size_t(round_up(num_queries, kLanes)) * (2 + round_up(head_dim, kLanes));
}
static constexpr size_t span_scratch_floats(int num_queries, int head_dim) {
  return size_t(kScoreStride) * (num_queries + round_up(head_dim, kLanes));
}

// ---- Recurrences ----
struct DeltaHead {
  float* state;  // [value_dim / 16][key_dim][16]
  int key_dim, value_dim;
  bool corrects;  // the state towards the value, by `beta` of the way. Otherwise the state gains beta * value
  float skip;     // of the value, which the result then gains
};
struct DeltaToken {
  const float *query, *key, *value;
  float* out;
  float decay, beta;
};

// ---- Screening the head ----
constexpr Number kScreenNumber = Number::int5;

// The greatest Euclidean lengths among a panel's rows, and among their differences from its screen's.
struct PanelLengths {
  float weight, error;
};

// ---- Sampling ----
struct NoiseKey {
  uint32_t first, second;
};

// A token's 31 random bits. `Bits` is uint32_t or a vector of them, and `constant` makes one.
template <class Bits, class Constant>
static HEADRACE_INLINE Bits noise_bits(Bits token, NoiseKey key, Constant constant) {
  Bits bits = (token + constant(key.first)) * constant(0x9e3779b1u);
  bits = (bits ^ (bits >> 16) ^ constant(key.second)) * constant(0x7feb352du);
  bits = (bits ^ (bits >> 15)) * constant(0x846ca68bu);
  return (bits ^ (bits >> 16)) >> 1;
}

struct Kernels {
  // Packs up to 16 rows of floats into one panel. False if an integer format cannot hold them.
  bool (*pack_panel)(const void* rows, Number source, int num_rows, int num_inputs, Format format, uint8_t* panel);
  void (*read_row)(Panels matrix, int row, float* out);
  // out is [num_rows][16 * num_panels]; scratch holds one float32 panel of whole groups.
  void (*multiply_floats)(Panels matrix, const float* x, size_t x_stride, int num_rows, float* out, size_t out_stride,
                          float* scratch);
  void (*multiply_groups)(Panels matrix, const ActivationGroup* x, int num_rows, float* out, size_t out_stride,
                          float* scratch);

  // One row of n values each. The output may be an input.
  void (*quantize)(const float* x, int n, Rounding rounding, ActivationGroup* out);
  void (*norm)(const float* x, int n, const float* weight, const float* bias, float eps, bool centered, float* out);
  void (*activate)(Activation kind, const float* x, int n, float* out);
  void (*add)(const float* a, const float* b, int n, float* out);
  void (*mul)(const float* a, const float* b, int n, float* out);
  void (*scale)(const float* x, float factor, int n, float* out);
  float (*sum)(const float* x, int n);
  void (*soft_cap)(const float* x, float cap, int n, float* out);
  void (*clamped_gate)(const float* gate, const float* up, Clamp clamp, int n, float* out);
  void (*rotate_pairs)(const float* x, const float* cos, const float* sin, int num_pairs, float* out);

  void (*store_key_value)(HeadShape head, const float* key, const float* value, uint8_t* block, int slot);
  void (*attend_span)(const Span& span, float* partial, float* scratch);
  void (*merge_partials)(float* total, const float* partial, int num_queries, int head_dim);
  // `sink`, unless null, is one more score, which has no value.
  void (*finish_query)(const float* total, int num_queries, int head_dim, int query, const float* sink, float* out);

  // out = the sum over taps of taps[tap] * weights[tap * weight_stride ...], for n channels.
  void (*convolve)(const float* const* taps, const float* weights, size_t weight_stride, int num_taps, int n,
                   float* out);
  void (*recurrence)(const DeltaHead& head, const DeltaToken* tokens, int num_tokens);

  // Over n logits or weights. A search returns the first match from `from` on, or n.
  float (*maximum)(const float* x, int n);                                                  // NaN if any value is
  float (*exponentiate)(const float* x, int n, float peak, float temperature, float* out);  // returns the sum
  float (*sum_above)(const float* x, int n, float threshold);
  int (*count_above)(const float* x, int n, float threshold);
  int (*find_above)(const float* x, int from, int n, float threshold);
  int (*find_contender)(const float* weights, int from, int n, float threshold, float score, NoiseKey key);

  PanelLengths (*screen_panel)(Panels panel, uint8_t* screen);
  void (*add_margins)(float* logits, const PanelLengths* lengths, int num_panels, float of_error, float of_weight);

  // spin returns its count of multiply-adds. It reads 32 seeds.
  double (*spin)(Number number, const float* seeds, int num_rounds, float* result);
  float (*read_memory)(const uint8_t* from, size_t num_bytes);
};

}  // namespace headrace
