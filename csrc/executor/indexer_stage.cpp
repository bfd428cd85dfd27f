#include "executor/indexer_stage.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>

namespace headrace {

constexpr int kTileRows = 16;           // which share one copy of the keys
constexpr int kTaskPools = 4 * kLanes;  // whose keys stay in L2
constexpr size_t kMaxScores = 4 << 20;  // at once, but for the last tile's

void PoolCache::store(const Step& step, Row row, const float* key) const {
  const int index = row.position() / kBlockTokens;
  if ((row.position() + 1) % pool_length || holder(*row.chunk, index) != places.own_index) return;
  float* to = block(step, *row.chunk, index) + row.position() % kBlockTokens / pool_length;
  for (int dim = 0; dim < key_dim; ++dim) to[dim * block_pools()] = key[dim];
}

IndexerStage::IndexerStage(PoolCache cache, Exchange* holders, const Buffer& queries, const Buffer& out,
                           Scratch& scores)
    : cache_(cache),
      holders_(holders),
      queries_(queries),
      out_(out),
      scores_(scores),
      items_(cache.places.num_holders) {
  require(queries.width % cache.key_dim == 0 && &queries != &out, "whole heads, apart from the output", queries.width);
}

// Takes as many rows as there is room for, and returns their end. A row that sees few pools needs no scores.
int IndexerStage::cut_tasks(const Step& step, int first_row) {
  tasks_.clear();
  for (auto& items : items_) items.clear();
  const int step_end = step.first_row + step.num_rows;
  size_t num_scores = 0;
  int row = first_row;
  for (int end; row < step_end && num_scores < kMaxScores; row = end) {
    const auto [chunk, index] = step.rows[row];
    end = std::min({step_end, row + kTileRows, row - index + static_cast<int>(chunk->token_ids.size())});
    const int num_pools = num_seen(step, end - 1);
    if (num_pools <= out_.width) continue;
    for (int i = row; i < end; ++i, num_scores += num_pools) offsets_[i] = num_scores;
    add_tasks(*chunk, row, end - row, num_pools);
  }
  scores_.reserve(num_scores);
  return row;
}

void IndexerStage::add_tasks(const Chunk& chunk, int first_row, int num_rows, int num_pools) {
  const int run = cache_.block_pools();
  for (int pool = 0, count; pool < num_pools; pool += count) {
    count = std::min(kTaskPools, num_pools - pool);
    if (holders_) {
      const int holder = cache_.holder(chunk, pool / run);
      for (int next = run; next < count; next += run) {
        if (cache_.holder(chunk, (pool + next) / run) != holder) count = next;
      }
      for (int row = first_row; row < first_row + num_rows; ++row)
        items_[holder].push_back({offsets_[row] + pool, count});
      if (holder != holders_->index) continue;
    }
    tasks_.push_back({first_row, num_rows, pool, count});
  }
}

void IndexerStage::score(const Step& step, const Task& task, int thread) const {
  const Kernels& kernels = step.runtime.kernels;
  const int key_dim = cache_.key_dim, num_heads = queries_.width / key_dim, run = cache_.block_pools();
  const Format format{Number::float32};
  const size_t panel_floats = panel_bytes(format, key_dim) / sizeof(float),
               key_floats = kTaskPools / kLanes * panel_floats;
  float* keys = step.runtime.scratch(thread, key_floats + size_t(num_heads) * kTaskPools);
  float* products = keys + key_floats;
  for (int pool = 0; pool < task.num_pools; pool += run) {
    const float* from = cache_.block(step, *step.rows[task.first_row].chunk, (task.first_pool + pool) / run);
    float* to = keys + pool / kLanes * panel_floats + pool % kLanes;
    for (int dim = 0; dim < key_dim; ++dim) {
      for (int i = 0; i < run; ++i) to[dim * kLanes + i] = from[dim * run + i];
    }
  }
  const Panels panels{reinterpret_cast<const uint8_t*>(keys), format, ceil_div(task.num_pools, kLanes), key_dim};
  for (int row = task.first_row; row < task.first_row + task.num_rows; ++row) {
    kernels.multiply_floats(panels, queries_.floats(row), key_dim, num_heads, products, kTaskPools, nullptr);
    kernels.activate(Activation::relu, products, num_heads * kTaskPools, products);
    for (int head = 1; head < num_heads; ++head)
      kernels.add(products, products + head * kTaskPools, kTaskPools, products);
    std::copy_n(products, task.num_pools, scores_.data() + offsets_[row] + task.first_pool);
  }
}

void IndexerStage::gather_scores(ThreadPool& pool) const {
  holders_->all_gather(
      pool,
      [&](int member) { return Exchange::Share{static_cast<int>(items_[member].size()), kTaskPools * sizeof(float)}; },
      [&](int index, uint8_t* slot) {
        const Item& item = items_[holders_->index][index];
        std::memcpy(slot, scores_.data() + item.offset, item.num_pools * sizeof(float));
      },
      [&](int member, int index, const uint8_t* slot) {
        const Item& item = items_[member][index];
        std::memcpy(scores_.data() + item.offset, slot, item.num_pools * sizeof(float));
      });
}

void IndexerStage::choose(const Step& step, int row) const {
  const int num_pools = num_seen(step, row);
  float* out = out_.floats(row);
  if (num_pools <= out_.width) {
    std::iota(out, out + num_pools, 0.0f);
    return std::fill(out + num_pools, out + out_.width, -1.0f);
  }
  // No score is below zero, so without a sign their bits are in their order, with NaN first.
  const auto rank = [scores = scores_.data() + offsets_[row]](int pool) {
    return uint64_t{std::bit_cast<uint32_t>(scores[pool]) & 0x7fffffff} << 32 | ~uint32_t(pool);
  };
  std::vector<uint64_t> ranks(num_pools);
  for (int pool = 0; pool < num_pools; ++pool) ranks[pool] = rank(pool);
  std::ranges::nth_element(ranks, ranks.begin() + out_.width - 1, std::greater());
  for (int pool = 0; pool < num_pools; ++pool) {
    if (rank(pool) >= ranks[out_.width - 1]) *out++ = float(pool);
  }
}

void IndexerStage::run(const Step& step) {
  ThreadPool& pool = step.runtime.pool;
  offsets_.resize(step.rows.size());
  for (int first = step.first_row, end; first < step.first_row + step.num_rows; first = end) {
    end = cut_tasks(step, first);
    pool.run(static_cast<int>(tasks_.size()), [&](int task, int thread) { score(step, tasks_[task], thread); });
    if (holders_) gather_scores(pool);
    pool.run(end - first, [&](int row, int) { choose(step, first + row); });
  }
}

}  // namespace headrace
