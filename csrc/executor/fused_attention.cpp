#include "executor/fused_attention.h"

#include <set>

namespace headrace {

// One thread runs a head's row ops for all the rows, which for more of them takes longer than the barriers that it
// saves.
constexpr int kMaxFusedRows = 8;

bool FusedAttention::suits(const MatmulStage& products, const RowStage& rows, const AttentionStage& attention) {
  const int num_heads = attention.num_kv_heads();
  if (num_heads > ThreadPool::kMaxAdditions || rows.column_ops().empty()) return false;
  std::set<const Buffer*> written{&attention.out()}, read_whole;
  for (const Product& product : products.products()) {
    if (product.out->grouped || product.out->width % (num_heads * kLanes)) return false;
    written.insert(product.out);
    read_whole.insert(product.x);
  }
  for (const RowStage::ColumnOp& op : rows.column_ops()) {
    if (op.width / op.unit % num_heads) return false;
    if (op.out) written.insert(op.out);
    if (op.table) read_whole.insert(op.table);
  }
  return std::ranges::none_of(written, [&](const Buffer* buffer) { return read_whole.contains(buffer); });
}

bool FusedAttention::pays(const Step& step) {
  return step.runtime.pool.num_threads() > 1 && step.num_rows <= kMaxFusedRows;
}

FusedAttention::FusedAttention(MatmulStage& products, const RowStage& rows, AttentionStage& attention)
    : products_(products), rows_(rows), attention_(attention), heads_(attention.num_kv_heads()) {
  name = "attention, with Q, K, V";
}

void FusedAttention::run(const Step& step) {
  ThreadPool& pool = step.runtime.pool;
  const int num_heads = attention_.num_kv_heads();
  ProductTasks& tasks = products_.tasks_for(step, num_heads);
  tasks.prepare(step.runtime, step.slots);
  attention_.cut_by_head(step);
  // The attention's tasks are numbered after the products'.
  const int num_products = tasks.share_ends().back();
  std::array<int, ThreadPool::kMaxAdditions> counts{};
  for (int task = 0; task < num_products; ++task) ++counts[tasks.part_of(task)];
  for (int head = 0; head < num_heads; ++head)
    heads_[head].num_unfinished.store(counts[head], std::memory_order_relaxed);

  pool.run_shares(tasks.share_ends(), [&](int task, int thread) {
    if (task >= num_products) return attention_.run_task(step, task - num_products, thread);
    tasks.run_task(step.runtime, task, step.slots, thread);
    const int head = tasks.part_of(task);
    if (--heads_[head].num_unfinished > 0) return;
    for (int row = step.first_row; row < step.first_row + step.num_rows; ++row) {
      for (const RowStage::ColumnOp& op : rows_.column_ops()) op.run(step, row, {head, num_heads});
    }
    const int first = attention_.first_task(head);
    pool.add_tasks(num_products + first + 1, num_products + attention_.first_task(head + 1));
    attention_.run_task(step, first, thread);
  });
}

Work FusedAttention::work() const {
  Work both = products_.work();
  both += attention_.work();
  return both;
}

}  // namespace headrace
