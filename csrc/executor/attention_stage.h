#pragma once

#include "executor/stage.h"

namespace headrace {

struct AttentionShape {
  HeadShape head;
  int num_heads;
  int num_kv_heads;
  size_t cache_offset;  // of the first KV head within a block

  size_t head_offset(int kv_head) const { return cache_offset + kv_head * head_block_bytes(head); }
  int group() const { return num_heads / num_kv_heads; }
};

// Causal attention over the cache, into which an earlier stage has written this step's keys and values.
class AttentionStage : public Stage {
 public:
  // `partials` is working memory that all of a plan's attention stages share.
  AttentionStage(AttentionShape shape, float scale, const Buffer& queries, const Buffer& out, Mapping& partials)
      : shape_(shape), scale_(scale), queries_(queries), out_(out), partials_(partials) {}

  void run(const Step& step) override;

 private:
  // Tokens of one chunk that end in the same span, for one KV head.
  struct Tile {
    const Chunk* chunk;
    int first_row, first_position, num_tokens, kv_head;
    float* partials = nullptr;  // one for each span, if the tile is split between threads

    int num_spans() const { return first_position / kSpanTokens + 1; }
  };
  struct Task {
    int tile, first_span, end_span;
  };

  void cut_tiles(const Step& step);
  void cut_tasks(int num_threads);
  void run_task(const Step& step, const Task& task, int thread) const;
  void finish(const Kernels& kernels, const Tile& tile, const float* total) const;
  size_t partial_size(const Tile& tile) const {
    return partial_floats(tile.num_tokens * shape_.group(), shape_.head.head_dim);
  }

  const AttentionShape shape_;
  const float scale_;
  const Buffer &queries_, &out_;
  Mapping& partials_;
  std::vector<Tile> tiles_;
  std::vector<Task> tasks_;
  std::vector<int> split_tiles_;
};

}  // namespace headrace
