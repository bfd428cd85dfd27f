#include "executor/indexer_stage.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace headrace {

constexpr int kTileRows = 16;           // which share one copy of the keys
constexpr int kTaskPools = 4 * kLanes;  // whose keys stay in L2
constexpr size_t kMaxScores = 4 << 20;  // at once, but for the last tile's

void PoolCache::store(const Step& step, Row row, const float* key) const {
  if ((row.position() + 1) % pool_length) return;
  float* to = block(step, *row.chunk, row.position() / kBlockTokens) + row.position() % kBlockTokens / pool_length;
  for (int dim = 0; dim < key_dim; ++dim) to[dim * block_pools()] = key[dim];
}

IndexerStage::IndexerStage(PoolCache cache, const Buffer& queries, const Buffer& out, Scratch& scores)
    : cache_(cache), queries_(queries), out_(out), scores_(scores) {
  require(queries.width % cache.key_dim == 0 && &queries != &out, "whole heads, apart from the output", queries.width);
}

// Takes as many rows as there is room for, and returns their end. A row that sees few pools needs no scores.
int IndexerStage::cut_tasks(const Step& step, int first_row) {
  tasks_.clear();
  const int step_end = step.first_row + step.num_rows;
  size_t num_scores = 0;
  int row = first_row;
  for (int end; row < step_end && num_scores < kMaxScores; row = end) {
    const auto [chunk, index] = step.rows[row];
    end = std::min({step_end, row + kTileRows, row - index + static_cast<int>(chunk->token_ids.size())});
    const int num_pools = num_seen(step, end - 1);
    if (num_pools <= out_.width) continue;
    for (int i = row; i < end; ++i, num_scores += num_pools) offsets_[i] = num_scores;
    for (int pool = 0; pool < num_pools; pool += kTaskPools) {
      tasks_.push_back({row, end - row, pool, std::min(kTaskPools, num_pools - pool)});
    }
  }
  scores_.reserve(num_scores);
  return row;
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
    pool.run(end - first, [&](int row, int) { choose(step, first + row); });
  }
}

}  // namespace headrace
