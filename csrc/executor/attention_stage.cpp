#include "executor/attention_stage.h"

#include <algorithm>

namespace headrace {

// A tile reads every block that any of its tokens chose. Beyond so many times the indexer's budget that is most of
// them, while one token by itself reads at most a block for each pool.
constexpr int kMaxTiledBudgets = 8;

AttentionStage::AttentionStage(KeyCache cache, Visibility visibility, Scoring scoring, Queries queries,
                               const Buffer* pools, const Buffer& out, Scratch& partials)
    : cache_(cache),
      group_(out.width / cache.head.head_dim / cache.num_kv_heads),
      visibility_(visibility),
      scoring_(std::move(scoring)),
      queries_(queries),
      out_(out),
      pools_(pools),
      partials_(partials) {
  require(out.width % (cache.head.head_dim * cache.num_kv_heads) == 0, "whole groups of whole heads", out.width);
  checked_range(group_, 1, kMaxGroup, "groups of query heads");
  require(scoring_.sinks.empty() || scoring_.sinks.size() == size_t(group_) * cache.num_kv_heads,
          "a sink for each query head", scoring_.sinks.size());
  const auto [causal, window, chunk_length, pool_length, longest_span, first_key, num_keys] = visibility;
  for (const int size : {window, chunk_length, pool_length, longest_span, first_key, num_keys})
    checked_range(size, 0, kMaxSize, "lengths of attention");
  require((window > 0) + (chunk_length > 0) + (pool_length > 0) + (first_key > 0) + (num_keys > 0) <= 1 &&
              (!longest_span || chunk_length + pool_length + first_key + num_keys == 0),
          "one of a window or spans, dual chunks, pools, a first key and a count of keys");
  require(pools ? causal && pool_length && kBlockTokens % pool_length == 0 : !pool_length,
          "chosen pools with a length that divides a block, or neither", pool_length);
}

void AttentionStage::cut_tiles(const Step& step) {
  tiles_.clear();
  segments_.clear();
  int tile_tokens = kTileTokens;  // fewer, if there would be too few tiles to go round
  while (tile_tokens > kMaxSplitTokens &&
         step.num_rows / tile_tokens * cache_.num_kv_heads < 2 * step.runtime.pool.num_threads())
    tile_tokens /= 2;
  for (size_t i = 0; i < step.chunks.size(); ++i) {
    const Chunk& chunk = step.chunks[i];
    const int end = chunk.start + static_cast<int>(chunk.token_ids.size());
    const int first_own = chunk.start + step.first_row - step.first_rows[i];
    const int own_end = std::min(end, first_own + step.num_rows);
    const int own_start = std::max(chunk.start, first_own);
    const int longest = own_end - own_start <= kMaxSplitTokens ? kTileTokens : tile_tokens;
    for (int position = own_start, next; position < own_end; position = next) {
      next = std::min(own_end, round_up(position + 1, longest));
      if (visibility_.chunk_length) next = std::min(next, round_up(position + 1, visibility_.chunk_length));
      require(position >= std::max(visibility_.first_key, visibility_.num_keys), "tokens after an encoder's rows",
              position);
      if (!sees_all_pools(position / kMaxTiledBudgets)) next = position + 1;
      const auto both_ways = span_at(chunk, position, next);
      const int first = static_cast<int>(segments_.size()), row = step.first_rows[i] + position - chunk.start;
      cut_segments(position, next - position, end, both_ways);
      for (int kv_head = 0; kv_head < cache_.num_kv_heads; ++kv_head) {
        tiles_.push_back(
            {&chunk, row, position, next - position, kv_head, first, static_cast<int>(segments_.size()) - first});
      }
    }
  }
}

// The chunk's span that holds the position, if any. Lowers `next` to where that changes.
std::optional<std::pair<int, int>> AttentionStage::span_at(const Chunk& chunk, int position, int& next) const {
  const auto found = std::ranges::upper_bound(chunk.spans, position, {}, &std::pair<int, int>::second);
  if (!visibility_.longest_span || found == chunk.spans.end()) return {};
  next = std::min(next, found->first <= position ? found->second : found->first);
  return found->first <= position ? std::optional(*found) : std::nullopt;
}

void AttentionStage::cut_segments(int position, int num_tokens, int chunk_end,
                                  std::optional<std::pair<int, int>> both_ways) {
  const auto add = [&](int query, KeyRange keys) {
    const int end = keys.end + keys.end_step * (num_tokens - 1);
    for (int span = std::max(0, keys.begin) / kSpanTokens; keys.begin < end && span * kSpanTokens < end; ++span) {
      const int first = span * kSpanTokens;
      segments_.push_back({span, query, {keys.begin - first, keys.begin_step, keys.end - first, keys.end_step}});
    }
  };
  if (visibility_.num_keys) return add(0, {0, 0, visibility_.num_keys, 0});
  const auto [span_begin, span_end] = both_ways.value_or(std::pair(0, chunk_end));
  if (!visibility_.causal) return add(0, {span_begin, 0, span_end, 0});
  if (!visibility_.chunk_length) {
    const int window = visibility_.window;
    return add(0, {window ? position + 1 - window : visibility_.first_key, window > 0,
                   both_ways ? span_end : position + 1, !both_ways});
  }
  const int length = visibility_.chunk_length, own = position / length * length, previous = std::max(0, own - length);
  add(2, {0, 0, previous, 0});
  add(1, {previous, 0, own, 0});
  add(0, {own, 0, position + 1, 1});
}

// A tile that is more than half of one thread's share is split by span, so that one long sequence uses every thread.
void AttentionStage::cut_tasks(int num_threads) {
  tasks_.clear();
  split_tiles_.clear();
  int64_t work = 0;
  for (const Tile& tile : tiles_) work += int64_t{tile.num_tokens} * tile.num_segments;
  size_t num_floats = 0;
  for (int i = 0; i < static_cast<int>(tiles_.size()); ++i) {
    const Tile& tile = tiles_[i];
    const int num_segments = tile.num_segments;
    int task_segments = num_segments;
    if (num_threads > 1 && tile.num_tokens <= kMaxSplitTokens) {
      task_segments = static_cast<int>(std::clamp<int64_t>(work / (2 * num_threads * tile.num_tokens), 1, kMaxSize));
    }
    if (task_segments < num_segments) {
      split_tiles_.push_back(i);
      num_floats += num_segments * partial_size(tile);
    }
    for (int first = 0; first < num_segments; first += task_segments) {
      tasks_.push_back({i, first, std::min(num_segments, first + task_segments)});
    }
  }
  if (num_floats && num_segments_done_.size() < tiles_.size())
    num_segments_done_ = std::vector<std::atomic<int>>(tiles_.size());
  float* next = partials_.reserve(num_floats);
  for (const int i : split_tiles_) {
    num_segments_done_[i].store(0, std::memory_order_relaxed);
    tiles_[i].partials = next;
    next += tiles_[i].num_segments * partial_size(tiles_[i]);
  }
}

void AttentionStage::cut_by_head(const Step& step) {
  cut_tiles(step);
  std::ranges::sort(tiles_, {}, [](const Tile& tile) { return std::pair(tile.kv_head, tile.first_row); });
  cut_tasks(step.runtime.pool.num_threads());
  first_tasks_.assign(cache_.num_kv_heads + 1, 0);
  for (int i = 0; i < static_cast<int>(tasks_.size()); ++i) first_tasks_[tiles_[tasks_[i].tile].kv_head + 1] = i + 1;
}

void AttentionStage::run(const Step& step) {
  cut_tiles(step);
  cut_tasks(step.runtime.pool.num_threads());
  step.runtime.pool.run(static_cast<int>(tasks_.size()), [&](int task, int thread) { run_task(step, task, thread); });
}

// Whichever thread ends a split tile's last task merges its spans, in order.
void AttentionStage::run_task(const Step& step, int index, int thread) {
  const Task& task = tasks_[index];
  const Tile& tile = tiles_[task.tile];
  attend(step, task, thread);
  const int count = task.end - task.begin;
  if (!tile.partials || (num_segments_done_[task.tile] += count) < tile.num_segments) return;
  for (int i = 1; i < tile.num_segments; ++i) {
    step.runtime.kernels.merge_partials(tile.partials, tile.partials + i * partial_size(tile), tile.num_tokens * group_,
                                        cache_.head.head_dim);
  }
  finish(step.runtime.kernels, tile, tile.partials);
}

Work AttentionStage::work() const {
  Work work;
  for (const Tile& tile : tiles_) {
    double num_keys = 0;  // that the tile's middle token sees
    for (const auto& [span, query, keys] : std::span(segments_).subspan(tile.first_segment, tile.num_segments)) {
      const auto edge = [&](int first, int step) {
        return std::clamp(first + step * (tile.num_tokens / 2), 0, kSpanTokens);
      };
      num_keys += edge(keys.end, keys.end_step) - edge(keys.begin, keys.begin_step);
    }
    work.products[0] += 2 * num_keys * tile.num_tokens * group_ * cache_.head.head_dim;
    if (size_t(tile.num_tokens) == tile.chunk->token_ids.size())
      work.bytes += num_keys / kBlockTokens * layout_of(cache_.head).end;
  }
  return work;
}

// Hidden keys have a weight of zero, so leaving out a whole block of them changes no bit.
void AttentionStage::keep_chosen_keys(const Tile& tile, int span_index, Span& span, uint16_t* masks) const {
  const int length = visibility_.pool_length, first = span_index * kSpanTokens / length;
  const float end = float(first + kSpanTokens / length);
  std::fill_n(masks, tile.num_tokens * kSpanBlocks, 0);
  for (int token = 0; token < tile.num_tokens; ++token) {
    const auto see = [&](float pool) {
      if (!(pool >= first && pool < end)) return false;
      const int key = (static_cast<int>(pool) - first) * length;
      masks[token * kSpanBlocks + key / kBlockTokens] |= ((1 << length) - 1) << key % kBlockTokens;
      return true;
    };
    const int num_whole = (tile.position + token + 1) / length;
    const std::span chosen(pools_->floats(tile.first_row + token), std::min(num_whole, pools_->width));
    for (auto pool = std::ranges::lower_bound(chosen, first); pool != chosen.end() && see(*pool);) ++pool;
    see(float(num_whole));
  }
  const int own_block = (tile.position - span_index * kSpanTokens) / kBlockTokens;
  int num_kept = 0;
  for (int block = 0; block < kSpanBlocks; ++block) {
    bool is_seen = block >= own_block;
    for (int token = 0; token < tile.num_tokens; ++token) {
      is_seen |= (masks[token * kSpanBlocks + num_kept] = masks[token * kSpanBlocks + block]) != 0;
    }
    if (is_seen) span.blocks[num_kept++] = span.blocks[block];
  }
  if (own_block >= kSpanBlocks) span.keys = {0, 0, kSpanTokens, 0};
  span.keys.end -= (kSpanBlocks - num_kept) * kBlockTokens;
  std::ranges::fill(span.upcoming, nullptr);
  span.masks = masks;
}

void AttentionStage::attend(const Step& step, const Task& task, int thread) const {
  const Kernels& kernels = step.runtime.kernels;
  const Tile& tile = tiles_[task.tile];
  const int head_dim = cache_.head.head_dim, group = group_, num_queries = tile.num_tokens * group;
  const size_t size = partial_size(tile);
  float* total = step.runtime.scratch(thread, 3 * size + span_scratch_floats(num_queries, head_dim));
  float *latest = total + size, *queries = latest + size, *scratch = queries + size;
  const int width = group * head_dim;
  const int num_blocks = ceil_div(tile.chunk->start + static_cast<int>(tile.chunk->token_ids.size()), kBlockTokens);
  const std::vector<int>& table = tile.chunk->block_tables[cache_.table];
  const Cache& cache = step.caches[cache_.table];
  // The kernel reads only the blocks of a span that hold a key that the tile sees, so it never meets a null.
  const auto block = [&](int index) -> const uint8_t* {
    const bool is_held = index < num_blocks && table[index] != kNoBlock;
    return is_held ? cache.at(table[index], cache_.head_offset(tile.kv_head)) : nullptr;
  };
  for (int index = task.begin, gathered = -1; index < task.end; ++index) {
    const Segment& segment = segments_[tile.first_segment + index];
    for (int token = 0; token < tile.num_tokens && gathered != segment.query; ++token) {
      const float* row = queries_[segment.query]->floats(tile.first_row + token);
      kernels.scale(row + tile.kv_head * width, scoring_.scale, width, queries + token * width);
    }
    gathered = segment.query;
    Span span{cache_.head, queries, tile.num_tokens, group, segment.keys, {}, {}, scoring_.cap};
    for (int i = 0; i < kSpanBlocks; ++i) {
      span.blocks[i] = block(segment.span * kSpanBlocks + i);
      span.upcoming[i] = index + 1 < task.end ? block((segment.span + 1) * kSpanBlocks + i) : nullptr;
    }
    uint16_t masks[kTileTokens * kSpanBlocks];
    if (is_masked(tile)) keep_chosen_keys(tile, segment.span, span, masks);
    float* partial = tile.partials ? tile.partials + index * size : index == 0 ? total : latest;
    if (span.masks && span.keys.end == 0 && partial == latest) continue;
    kernels.attend_span(span, partial, scratch);
    if (partial == latest) kernels.merge_partials(total, latest, num_queries, head_dim);
  }
  if (!tile.partials) finish(kernels, tile, total);
}

void AttentionStage::finish(const Kernels& kernels, const Tile& tile, const float* total) const {
  const int head_dim = cache_.head.head_dim, group = group_, num_queries = tile.num_tokens * group;
  for (int query = 0; query < num_queries; ++query) {
    const int head = tile.kv_head * group + query % group;
    const float* sink = scoring_.sinks.empty() ? nullptr : &scoring_.sinks[head];
    kernels.finish_query(total, num_queries, head_dim, query, sink,
                         out_.floats(tile.first_row + query / group) + head * head_dim);
  }
}

}  // namespace headrace
