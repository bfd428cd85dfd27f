#pragma once

#include "executor/gather.h"
#include "executor/stage.h"

namespace headrace {

// Where an indexer's keys lie in a cache group's blocks: as float32 [dim][the block's pools].
struct PoolCache {
  int key_dim, pool_length;
  int table;      // the index of the group's block table
  size_t offset;  // within a block
  BlockPlaces places;

  int block_pools() const { return kBlockTokens / pool_length; }
  size_t block_floats() const { return size_t(round_up(key_dim * block_pools(), kLanes)); }
  int holder(const Chunk& chunk, int index) const { return places.holder(chunk.block_tables[table][index]); }
  float* block(const Step& step, const Chunk& chunk, int index) const {
    return reinterpret_cast<float*>(step.caches[table].at(places.place(chunk.block_tables[table][index]), offset));
  }
  // Keeps the row's key if the row ends a pool in one of this rank's blocks.
  void store(const Step& step, Row row, const float* key) const;
};

// Scores the whole pools that each row sees, and writes the numbers of the best in order, and then -1. Of equal scores
// the earlier pool wins. An earlier stage has stored this step's keys. If the blocks are dealt, each rank scores the
// pools that it holds, and all gather the scores.
class IndexerStage : public Stage {
 public:
  // `holders` is null unless the blocks are dealt. `scores` is working memory that other stages share.
  IndexerStage(PoolCache cache, Exchange* holders, const Buffer& queries, const Buffer& out, Scratch& scores);

  void run(const Step& step) override;

 private:
  // Consecutive pools that one rank holds, against consecutive rows of one chunk.
  struct Task {
    int first_row, num_rows, first_pool, num_pools;
  };
  // One row's scores from one task.
  struct Item {
    size_t offset;
    int num_pools;
  };

  int num_seen(const Step& step, int row) const { return (step.rows[row].position() + 1) / cache_.pool_length; }
  int cut_tasks(const Step& step, int first_row);
  void add_tasks(const Chunk& chunk, int first_row, int num_rows, int num_pools);
  void score(const Step& step, const Task& task, int thread) const;
  void gather_scores(ThreadPool& pool) const;
  void choose(const Step& step, int row) const;

  const PoolCache cache_;
  Exchange* const holders_;
  const Buffer &queries_, &out_;
  Scratch& scores_;
  std::vector<Task> tasks_;               // this rank's
  std::vector<std::vector<Item>> items_;  // by holder
  std::vector<size_t> offsets_;           // of each row's scores
};

}  // namespace headrace
