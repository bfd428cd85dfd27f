#pragma once

#include <algorithm>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <tuple>

#include "executor/attention_stage.h"
#include "executor/exchange_stages.h"
#include "executor/experts_stage.h"
#include "executor/fused_attention.h"
#include "executor/indexer_stage.h"
#include "executor/matmul_stage.h"
#include "executor/recurrent_stages.h"
#include "executor/row_stage.h"
#include "executor/split_attention_stage.h"

namespace headrace {

// angle = min(coordinate % period + offset, cap) * frequency
struct Rotation {
  std::vector<float> frequencies;
  std::vector<int> axes;  // which of a token's three coordinates each frequency takes
  float magnitude;
  int period, offset, cap;
  int lag;  // the coordinate is that of so many tokens earlier
};

// What chooses a table's row. A pair's second text is segment 1.
enum class LookupKey { token, position, segment };

inline bool are_frequencies(const std::vector<float>& values) {
  return std::ranges::all_of(values, [](float value) { return value >= 0 && value <= 1e6f; });
}

// A program as buffers and stages, appended op by op. Buffers are named by number. The body runs on every row of a
// step; the tail, from begin_tail() on, runs only on the rows that are read, a few at a time.
class Plan {
 public:
  using Bounds = std::vector<int>;
  using Stages = std::vector<std::unique_ptr<Stage>>;

  // Enough rows to keep the head compute-bound, and few enough that their logits stay small.
  static constexpr int kMaxTailRows = 64;
  static constexpr int kMaxCacheGroups = 256;

  // The members of `context` share each step's rows, and those of `tensor` its readouts. Either may be null.
  Plan(int max_rows, std::shared_ptr<Exchange> tensor, std::shared_ptr<Exchange> context)
      : max_rows_(checked_size(max_rows)), tensor_(std::move(tensor)), context_(std::move(context)) {}

  int buffer(int width, Rounding rounding);
  // The ops so far are not the body's: they run on the rows of an encoder's output, and store keys and values.
  void end_prelude();
  void begin_tail();
  // Names the stages that the next ops begin, for profiles.
  void name(std::string name) { name_ = std::move(name); }
  // A pipeline's earlier stages have no tail and no output.
  void finish(std::optional<int> output);

  // Here and below, `bounds` deal something among the tensor ranks, or are empty if this rank has all of it.
  void embed(std::shared_ptr<Matrix> table, std::shared_ptr<Deltas> deltas, const Bounds& token_bounds, int out,
             float scale);
  void lookup(std::shared_ptr<Matrix> table, LookupKey key, int offset, int out);
  // Columns of each chunk's inputs.
  void input(int first_column, int num_columns, int out);
  // Adds columns of a chunk's media to the rows that have some. Without `x`, every row must.
  void add_media(std::optional<int> x, int first_column, int out);
  void clip(int x, float low, float high, int out);
  // Normalises each run of `size` values. The weight and any bias are as wide as a run, or as the row.
  void norm(int x, int size, std::vector<float> weight, std::vector<float> bias, float eps, bool centered, int out);
  void activate(int x, Activation kind, int out);
  void add(int a, int b, int out);
  // If `b` is narrower than `a`, each of its values multiplies a run.
  void mul(int a, int b, int out);
  void affine(int x, std::vector<float> factors, std::vector<float> bias, int out);
  void soft_cap(int x, float cap, int out);
  // Here the widths say how many copies, runs or parts there are.
  void columns(int x, int first, int out);
  void repeat(int x, int out);
  void sum_runs(int x, int out);
  void add_parts(int x, int out);
  void quantize(int x, int out);
  void take_rows(int x, int out);
  // Each row's cosines, then its sines.
  void angles(Rotation rotation, int out);
  // Scales by max(1, log(length) / log(trained)); or with `dual_chunk`, by max(1, 1 + log(length / trained) / 10);
  // or with a `beta`, by 1 + beta * log(1 + floor(position / trained)).
  void length_scale(int x, int trained_length, bool dual_chunk, float beta, int out);
  void rope(int x, int angles, int head_dim, int out);
  void linear(int x, Projection main, std::optional<Activation> activation, std::optional<Projection> up,
              std::optional<int> residual, int out);
  // Splits the cache group `table` along the sequence, before it has any cache: the members hold its blocks in turn.
  void deal_blocks(int table, std::shared_ptr<Exchange> holders);
  // Makes room for keys and values in the blocks of the cache group `table`, and returns that cache's number.
  int key_cache(int num_kv_heads, int head_dim, CacheFormat key_format, CacheFormat value_format, int table);
  void store(int k, int v, int cache);
  // `queries` are three under dual chunk attention, and otherwise one. If the cache's blocks are dealt, `head_bounds`
  // deal its query heads among their holders.
  void attention(const std::vector<int>& queries, std::optional<int> pools, int cache, Visibility visibility,
                 Scoring scoring, int out, const Bounds& head_bounds);
  void indexer(int q, int k, int pool_length, int table, int out);
  void experts(int x, int logits, Routing routing, Projection gate, Projection up, Projection down,
               Activation activation, std::optional<Clamp> clamp, int inner_width, const Bounds& inner_bounds,
               const Bounds& expert_bounds, int out);
  void convolve(int x, std::vector<float> weights, int out);
  void recurrence(int q, int k, int v, int decay_gates, std::optional<int> write_gates, int key_dim,
                  RecurrenceStage::Weights weights, int out);
  void gather_columns(std::optional<int> x, const Bounds& bounds, int out);
  void gather_rows(int x, int out);
  void hand_over(std::shared_ptr<Exchange> exchange, int values);

 private:
  friend class Executor;

  // The stage that was begun last, under its own type if later ops need it. The other fields are null.
  struct LastStage {
    RowStage* rows;         // which further row ops join
    MatmulStage* products;  // which further products join, unless they must wait for it
    ColumnGatherStage* gather;
    const MatmulStage* before_gather;
    MatmulStage* before_rows;
  };
  // A stage whose one product makes the output, or this rank's columns of it from `first_token` on.
  struct Head {
    const MatmulStage* stage;
    int first_token;
  };

  // The attention ops that share a block table.
  struct CacheGroup {
    size_t block_bytes = 0;
    int reach = 1;  // the most keys that a token sees, its own among them
    std::vector<Plane> planes;
    std::shared_ptr<Exchange> holders;  // null if this rank holds every block

    BlockPlaces places() const { return BlockPlaces(holders.get()); }
  };

  const Buffer& any(int id) const;
  const Buffer& floats(int id) const;
  const Buffer& floats(int id, int width) const;
  // Working memory that all layers share, with `copies` rows for each row of a step.
  const Buffer& shared_rows(int role, int copies, int width, Rounding rounding);
  Product staged(Product product, int role, int copies);
  void note_slots(const Deltas* deltas);
  std::optional<Deal> deal(const Bounds& bounds) const;
  Stages& stages();
  template <class Kind>
  Kind* begin(std::unique_ptr<Kind> stage) {
    Kind* begun = stage.get();
    stage->name = name_;
    stages().push_back(std::move(stage));
    last_ = {};
    return begun;
  }
  template <class Kind>
  void begin_recurrent(std::unique_ptr<Kind> stage);
  CacheGroup& cache_group(int table);
  // Adds so many heads to each block of a cache group, and returns the first one's offset.
  size_t add_plane(int table, int num_heads, size_t head_bytes);
  const KeyCache& key_cache_at(int id) const;
  void note_head(const MatmulStage* stage, const Buffer* logits, int first_token);
  RowStage& row_stage();
  void append(RowStage::Op op) { row_stage().append(std::move(op)); }
  void append(RowStage::ColumnOp op) { row_stage().append(std::move(op)); }
  void elementwise(int a, int b, int out, decltype(&Kernels::add) kernel);
  int max_tail_rows() const { return std::min(max_rows_, kMaxTailRows); }

  const int max_rows_;
  const std::shared_ptr<Exchange> tensor_, context_;
  std::deque<Buffer> buffers_;  // a deque keeps the stages' references valid
  std::map<std::tuple<int, int, int, Rounding>, Buffer> shared_rows_;
  Stages prelude_, body_, tail_;
  std::map<const Stage*, FusedAttention> fused_;  // by the first of the stages that each can stand in for
  LastStage last_{};
  Head head_{};
  std::string name_;
  bool in_tail_ = false, is_finished_ = false, has_executor_ = false;
  int num_body_buffers_ = 0;
  const Buffer* output_ = nullptr;
  int num_token_ids_ = kMaxSize, num_adapter_slots_ = kMaxSize;  // the least that any op has
  int embedding_width_ = 1;
  std::vector<CacheGroup> cache_groups_;  // by block table, up to the last that an op uses
  std::vector<KeyCache> key_caches_;
  size_t state_floats_ = 0;
  std::vector<Plane> state_planes_;
  Scratch partials_;
  SplitAttentionStage::Memory split_memory_;
};

}  // namespace headrace
