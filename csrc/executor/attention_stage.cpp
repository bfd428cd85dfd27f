#include "executor/attention_stage.h"

#include <algorithm>

namespace headrace {

constexpr int kTileTokens = 32;
constexpr int kMaxSplitTokens = 8;  // bounds the memory for partial results
static_assert(kSpanTokens % kTileTokens == 0);

void AttentionStage::cut_tiles(const Step& step) {
  tiles_.clear();
  int first_row = 0;
  for (const Chunk& chunk : step.chunks) {
    const int end = chunk.start + static_cast<int>(chunk.token_ids.size());
    for (int kv_head = 0; kv_head < shape_.num_kv_heads; ++kv_head) {
      for (int position = chunk.start, next; position < end; position = next) {
        next = std::min(end, round_up(position + 1, kTileTokens));
        tiles_.push_back({&chunk, first_row + position - chunk.start, position, next - position, kv_head});
      }
    }
    first_row += end - chunk.start;
  }
}

// A tile that is more than half of one thread's share is split by span, so that one long sequence uses every thread.
void AttentionStage::cut_tasks(int num_threads) {
  tasks_.clear();
  split_tiles_.clear();
  int64_t work = 0;
  for (const Tile& tile : tiles_) work += int64_t{tile.num_tokens} * tile.num_spans();
  size_t num_floats = 0;
  for (int i = 0; i < static_cast<int>(tiles_.size()); ++i) {
    const Tile& tile = tiles_[i];
    const int num_spans = tile.num_spans();
    int task_spans = num_spans;
    if (num_threads > 1 && tile.num_tokens <= kMaxSplitTokens) {
      task_spans = static_cast<int>(std::clamp<int64_t>(work / (2 * num_threads * tile.num_tokens), 2, kMaxSize));
    }
    if (task_spans < num_spans) {
      split_tiles_.push_back(i);
      num_floats += num_spans * partial_size(tile);
    }
    for (int span = 0; span < num_spans; span += task_spans) {
      tasks_.push_back({i, span, std::min(num_spans, span + task_spans)});
    }
  }
  if (partials_.num_bytes() < num_floats * sizeof(float)) partials_ = Mapping(2 * num_floats * sizeof(float));
  float* next = partials_.data<float>();
  for (const int i : split_tiles_) {
    tiles_[i].partials = next;
    next += tiles_[i].num_spans() * partial_size(tiles_[i]);
  }
}

void AttentionStage::run(const Step& step) {
  ThreadPool& pool = step.runtime.pool;
  const Kernels& kernels = step.runtime.kernels;
  cut_tiles(step);
  cut_tasks(pool.num_threads());
  pool.run(static_cast<int>(tasks_.size()), [&](int task, int thread) { run_task(step, tasks_[task], thread); });
  pool.run(static_cast<int>(split_tiles_.size()), [&](int task, int) {
    const Tile& tile = tiles_[split_tiles_[task]];
    for (int span = 1; span < tile.num_spans(); ++span) {
      kernels.merge_partials(tile.partials, tile.partials + span * partial_size(tile), tile.num_tokens * shape_.group(),
                             shape_.head.head_dim);
    }
    finish(kernels, tile, tile.partials);
  });
}

void AttentionStage::run_task(const Step& step, const Task& task, int thread) const {
  const Kernels& kernels = step.runtime.kernels;
  const Tile& tile = tiles_[task.tile];
  const int head_dim = shape_.head.head_dim, group = shape_.group(), num_queries = tile.num_tokens * group;
  const size_t size = partial_size(tile);
  float* total = step.runtime.scratch(thread, 3 * size + span_scratch_floats(num_queries, head_dim));
  float *latest = total + size, *queries = latest + size, *scratch = queries + size;
  const int width = group * head_dim;
  for (int token = 0; token < tile.num_tokens; ++token) {
    kernels.scale(queries_.floats(tile.first_row + token) + tile.kv_head * width, scale_, width,
                  queries + token * width);
  }

  const int num_blocks = ceil_div(tile.first_position + tile.num_tokens, kBlockTokens);
  const auto block = [&](int index) -> const uint8_t* {
    return index < num_blocks ? step.cache.at(tile.chunk->block_ids[index], shape_.head_offset(tile.kv_head)) : nullptr;
  };
  for (int index = task.first_span; index < task.end_span; ++index) {
    Span span{shape_.head, queries, tile.num_tokens, group, tile.first_position + 1 - index * kSpanTokens, {}, {}};
    for (int i = 0; i < kSpanBlocks; ++i) {
      span.blocks[i] = block(index * kSpanBlocks + i);
      span.upcoming[i] = block((index + 1) * kSpanBlocks + i);
    }
    float* partial = tile.partials ? tile.partials + index * size : index == 0 ? total : latest;
    kernels.attend_span(span, partial, scratch);
    if (partial == latest) kernels.merge_partials(total, latest, num_queries, head_dim);
  }
  if (!tile.partials) finish(kernels, tile, total);
}

void AttentionStage::finish(const Kernels& kernels, const Tile& tile, const float* total) const {
  const int head_dim = shape_.head.head_dim, group = shape_.group(), num_queries = tile.num_tokens * group;
  for (int query = 0; query < num_queries; ++query) {
    float* to = out_.floats(tile.first_row + query / group) + (tile.kv_head * group + query % group) * head_dim;
    kernels.finish_query(total, num_queries, head_dim, query, to);
  }
}

}  // namespace headrace
