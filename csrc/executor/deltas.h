// What adapters change in one matrix, by slot.
#pragma once

#include <memory>
#include <optional>

#include "weights/matrix.h"

namespace headrace {

// out = (replacement(x) + bias, or else what the base gives) + up(down(x)). All are floats, and stack experts as the
// base does. A table's `replacement` and `down` are tables too.
struct Delta {
  std::shared_ptr<Matrix> replacement;
  std::vector<float> bias;
  std::shared_ptr<Matrix> down, up;

  int rank() const { return up ? up->num_inputs : 0; }
};

class Deltas {
 public:
  static constexpr int kMaxSlots = 1 << 16;

  // The base is [num_experts][num_outputs][num_inputs]. As a table, its outputs are tokens and its inputs the width.
  Deltas(int num_slots, int num_experts, int num_outputs, int num_inputs, bool is_table)
      : num_experts(checked_size(num_experts)),
        num_outputs(checked_size(num_outputs)),
        num_inputs(checked_size(num_inputs)),
        is_table(is_table),
        slots_(checked_range(num_slots, 1, kMaxSlots, "counts of adapters")) {}

  void set(Runtime& runtime, int slot, std::optional<Delta> delta) {
    checked_range(slot, 0, num_slots() - 1, "adapters' slots");
    if (delta) check(*delta);
    const Runtime::Entry entry(runtime);
    slots_[slot] = std::move(delta);
  }

  int num_slots() const { return static_cast<int>(slots_.size()); }
  // Null if the slot is -1 or changes nothing here.
  const Delta* at(int slot) const { return size_t(slot) < slots_.size() && slots_[slot] ? &*slots_[slot] : nullptr; }

  // Makes room for down(x) of rows [0, end_row).
  void reserve(int end_row, int rank) {
    stride_ = std::max<size_t>(stride_, round_up(rank, kLanes));
    shrunk_.reserve(end_row * stride_);
  }
  float* shrunk(int row) const { return shrunk_.data() + row * stride_; }
  size_t stride() const { return stride_; }

  const int num_experts, num_outputs, num_inputs;
  const bool is_table;

 private:
  void check(const Delta& delta) const {
    const auto fits = [&](const std::shared_ptr<Matrix>& matrix, int outputs, int inputs) {
      return matrix && !is_scaled(matrix->format.values) && matrix->order.empty() && matrix->num_inputs == inputs &&
             matrix->num_panels() == int64_t{num_experts} * ceil_div(outputs, kLanes);
    };
    const int rank = delta.rank();
    require(!delta.replacement || fits(delta.replacement, num_outputs, num_inputs), "a replacement like its matrix");
    require(delta.bias.empty() || delta.bias.size() == size_t(num_outputs), "as many biases as outputs",
            delta.bias.size());
    require((!delta.down && !delta.up) ||
                (is_table ? fits(delta.down, num_outputs, rank) && fits(delta.up, num_inputs, rank)
                          : fits(delta.down, rank, num_inputs) && fits(delta.up, num_outputs, rank)),
            "an adapter's two halves, which fit their matrix");
  }

  std::vector<std::optional<Delta>> slots_;
  Scratch shrunk_;
  size_t stride_ = 0;
};

// Calls visit(delta, first, count) for each run of the rows that has one delta. `slots` is by row, or empty.
template <class Visit>
void for_each_delta(const Deltas* deltas, std::span<const int> slots, int first_row, int num_rows, Visit visit) {
  if (!deltas || slots.empty()) return;
  for (int first = first_row, end; first < first_row + num_rows; first = end) {
    for (end = first + 1; end < first_row + num_rows && slots[end] == slots[first];) ++end;
    if (const Delta* delta = deltas->at(slots[first])) visit(*delta, first, end - first);
  }
}

}  // namespace headrace
