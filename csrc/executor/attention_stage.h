#pragma once

#include <array>
#include <atomic>
#include <optional>

#include "executor/stage.h"

namespace headrace {

// Where some layers' keys and values lie in a cache group's blocks.
struct KeyCache {
  HeadShape head;
  int num_kv_heads;
  int table;      // the index of the group's block table
  size_t offset;  // of the first KV head within a block

  size_t head_offset(int kv_head) const { return offset + kv_head * layout_of(head).end; }
};

// Which keys a token sees.
struct Visibility {
  bool causal;       // otherwise a chunk is a whole sequence, and each token sees all of it
  int window;        // the latest keys that it sees, or 0 for all
  int chunk_length;  // of dual chunk attention, or 0
  int pool_length;   // of indexed attention, which sees the chosen pools of keys and the unfinished one, or 0
  int longest_span;  // if not 0, a token in one of its chunk's spans sees all of it, and unless causal nothing else
  int first_key;     // the position before which it sees none
  int num_keys;      // if not 0, it sees exactly so many from the first position on
};

struct Scoring {
  float scale;
  float cap;                 // a soft cap, or 0
  std::vector<float> sinks;  // for each query head one more score, which has no value, or empty
};

// Attention over the cache, into which an earlier stage has written this step's keys and values.
class AttentionStage : public Stage {
 public:
  // A token's query for its own dual chunk, for the one before, and for older ones. Only the first is used without
  // them.
  using Queries = std::array<const Buffer*, 3>;

  static constexpr int kMaxGroup = 1 << 16;  // keeps the kernels' offsets into a tile's scores inside an int

  // `pools` is an IndexerStage's output, or null. `partials` is working memory that all attention stages share.
  AttentionStage(KeyCache cache, Visibility visibility, Scoring scoring, Queries queries, const Buffer* pools,
                 const Buffer& out, Scratch& partials);

  void run(const Step& step) override;
  Work work() const override;

  // For a loop that has other tasks too: cut_by_head(), and then run_task() for each. It makes each KV head's tasks
  // consecutive.
  void cut_by_head(const Step& step);
  int first_task(int kv_head) const { return first_tasks_[kv_head]; }
  void run_task(const Step& step, int index, int thread);
  int num_kv_heads() const { return cache_.num_kv_heads; }
  const Buffer& out() const { return out_; }

 protected:
  static constexpr int kTileTokens = 32;
  static_assert(kSpanTokens % kTileTokens == 0);
  static constexpr int kMaxSplitTokens = 8;  // bounds the memory for partial results

  // The part of a span that one of the three queries sees.
  struct Segment {
    int span, query;
    KeyRange keys;
  };
  // Tokens of one chunk that lie in the same span and dual chunk, for one KV head.
  struct Tile {
    const Chunk* chunk;
    int first_row, position, num_tokens, kv_head;
    int first_segment, num_segments;
    float* partials = nullptr;  // one for each segment, if the tile is split between threads
  };
  struct Task {
    int tile, begin, end;  // of the tile's segments
  };

  // A chunk of up to kMaxSplitTokens gets the same tiles with any count of threads.
  void cut_tiles(const Step& step);
  bool sees_all_pools(int position) const {
    return !pools_ || (position + 1) / visibility_.pool_length <= pools_->width;
  }
  bool is_masked(const Tile& tile) const { return !sees_all_pools(tile.position + tile.num_tokens - 1); }
  // `masks` has room for kTileTokens * kSpanBlocks.
  void keep_chosen_keys(const Tile& tile, int span_index, Span& span, uint16_t* masks) const;
  void finish(const Kernels& kernels, const Tile& tile, const float* total) const;
  size_t partial_size(const Tile& tile) const { return partial_floats(tile.num_tokens * group_, cache_.head.head_dim); }

  const KeyCache cache_;
  const int group_;  // query heads to a KV head
  const Visibility visibility_;
  const Scoring scoring_;
  const Queries queries_;
  const Buffer& out_;
  std::vector<Segment> segments_;
  std::vector<Tile> tiles_;

 private:
  std::optional<std::pair<int, int>> span_at(const Chunk& chunk, int position, int& next) const;
  void cut_segments(int position, int num_tokens, int chunk_end, std::optional<std::pair<int, int>> both_ways);
  void cut_tasks(int num_threads);
  void attend(const Step& step, const Task& task, int thread) const;

  const Buffer* const pools_;
  Scratch& partials_;
  std::vector<Task> tasks_;
  std::vector<int> first_tasks_;  // of each KV head, and then the end
  std::vector<int> split_tiles_;
  std::vector<std::atomic<int>> num_segments_done_;  // by tile, if any is split
};

}  // namespace headrace
