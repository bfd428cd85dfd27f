#pragma once

#include "executor/attention_stage.h"
#include "executor/gather.h"

namespace headrace {

// Attention for one KV head whose blocks are dealt among the ranks that share it. Each has some of its query heads.
//
// If a chunk has few tokens and one rank holds all of a span, that rank attends to it for every head, and sends the
// partial results. Any other span's blocks are sent instead. Either way a rank then merges the spans in order for its
// own heads, so the bits are those of one process wherever the blocks lie.
class SplitAttentionStage : public AttentionStage {
 public:
  // Working memory that all these stages share.
  struct Memory {
    Scratch totals, queries, blocks, sent, received;
  };

  SplitAttentionStage(KeyCache cache, Visibility visibility, Scoring scoring, Queries queries, const Buffer* pools,
                      const Buffer& out, Scratch& partials, Deal heads, Memory& memory);

  void run(const Step& step) override;

 private:
  using Blocks = std::array<const uint8_t*, kSpanBlocks>;
  static constexpr int kNobody = -1;

  // One span of one chunk.
  struct Source {
    int holder;     // the member that attends to it for all, or kNobody if its blocks are sent
    Blocks blocks;  // null where this member has no use for one
  };
  // One segment of one tile.
  struct Visit {
    int tile, segment, source;
    size_t sent, received;  // where its partial results lie, if its source has a holder
  };
  struct Parcel {
    int block_id;
    uint8_t* copy;  // null if it is this member's own
  };
  struct Result {
    int visit, token;
  };
  struct TileState {
    size_t total;     // where its merged results lie
    int shared_row;   // of its first token among those whose queries all members have, or -1
    int num_visited;  // of its segments
  };
  // Some spans of some chunks. Their count is bounded, so that a long sequence's keys never lie whole on one rank.
  struct Round {
    std::vector<Source> sources;
    std::vector<Visit> visits;
    std::vector<Task> tasks;                   // each tile's run of visits
    std::vector<int> own_visits;               // whose sources this member holds
    std::vector<std::vector<Parcel>> parcels;  // by the member that sends them, as are the results
    std::vector<std::vector<Result>> results;
    size_t num_copied_bytes, num_sent_floats, num_received_floats;
  };

  int end_of_chunk(int first_tile) const;
  void prepare_tiles();
  void share_queries(const Step& step);
  void begin_round();
  void add_source(const Step& step, int tile, int span);
  void add_visits(int tile, int first_span, int end_span, int first_source);
  void run_round(const Step& step);
  void attend_for_all(const Step& step);
  void exchange_results(const Step& step);
  void exchange_blocks(const Step& step);
  void merge(const Step& step, const Task& task, int thread) const;
  float* shared_query(int query, int shared_row) const;
  size_t span_bytes() const { return kSpanBlocks * head_bytes_; }

  const Deal heads_;
  Exchange& exchange_;
  Memory& memory_;
  const size_t head_bytes_;  // of one block
  const int num_queries_;    // of a token: three under dual chunks
  const int max_sources_;    // of a round
  std::vector<TileState> states_;
  std::vector<int> shared_rows_;
  Round round_;
};

}  // namespace headrace
