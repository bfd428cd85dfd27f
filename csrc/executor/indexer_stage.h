#pragma once

#include "executor/stage.h"

namespace headrace {

// Where an indexer's keys lie in a cache group's blocks: as float32 [dim][the block's pools].
struct PoolCache {
  int key_dim, pool_length;
  int table;      // the index of the group's block table
  size_t offset;  // within a block

  int block_pools() const { return kBlockTokens / pool_length; }
  size_t block_floats() const { return size_t(round_up(key_dim * block_pools(), kLanes)); }
  float* block(const Step& step, const Chunk& chunk, int index) const {
    return reinterpret_cast<float*>(step.caches[table].at(chunk.block_tables[table][index], offset));
  }
  // Keeps the row's key if the row ends a pool.
  void store(const Step& step, Row row, const float* key) const;
};

// Scores the whole pools that each row sees, and writes the numbers of the best in order, and then -1. Of equal scores
// the earlier pool wins. An earlier stage has stored this step's keys.
class IndexerStage : public Stage {
 public:
  // `scores` is working memory that other stages share.
  IndexerStage(PoolCache cache, const Buffer& queries, const Buffer& out, Scratch& scores);

  void run(const Step& step) override;

 private:
  // Some pools against consecutive rows of one chunk.
  struct Task {
    int first_row, num_rows, first_pool, num_pools;
  };

  int num_seen(const Step& step, int row) const { return (step.rows[row].position() + 1) / cache_.pool_length; }
  int cut_tasks(const Step& step, int first_row);
  void score(const Step& step, const Task& task, int thread) const;
  void choose(const Step& step, int row) const;

  const PoolCache cache_;
  const Buffer &queries_, &out_;
  Scratch& scores_;
  std::vector<Task> tasks_;
  std::vector<size_t> offsets_;  // of each row's scores
};

}  // namespace headrace
