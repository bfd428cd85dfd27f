// The projections before an attention, their row ops and the attention itself as one loop, for steps of a few rows.
//
// A KV head needs only its own columns of Q, K and V. The thread that ends the last of those rotates and stores them,
// and adds the head's attention tasks to the loop. So no head waits for another, and a layer has one barrier less.
#pragma once

#include "executor/attention_stage.h"
#include "executor/matmul_stage.h"
#include "executor/row_stage.h"

namespace headrace {

class FusedAttention : public Stage {
 public:
  static constexpr int kNumStages = 3;  // that it stands in for, which are consecutive

  // Whether every op can be cut by KV head, and no head writes what another may still read.
  static bool suits(const MatmulStage& products, const RowStage& rows, const AttentionStage& attention);
  static bool pays(const Step& step);

  FusedAttention(MatmulStage& products, const RowStage& rows, AttentionStage& attention);

  void run(const Step& step) override;
  Work work() const override;

 private:
  struct alignas(128) Head {
    std::atomic<int> num_unfinished{0};  // of its products' tasks
  };

  MatmulStage& products_;
  const RowStage& rows_;
  AttentionStage& attention_;
  std::vector<Head> heads_;
};

}  // namespace headrace
