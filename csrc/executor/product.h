// A matrix product with its epilogue, and the tasks that it is cut into.
#pragma once

#include <memory>
#include <optional>

#include "executor/deltas.h"
#include "executor/stage.h"
#include "weights/matrix.h"

namespace headrace {

struct Projection {
  std::shared_ptr<Matrix> matrix;
  std::vector<float> bias;         // [expert][output], or empty if there is none
  bool rounds_input;               // if the matrix is of integers
  std::shared_ptr<Deltas> deltas;  // if adapters may change it, for which the product's input must be floats
  // If the product's input is not as the matrix reads it: where it is first put in order and rounded.
  const Buffer* staged = nullptr;

  Rounding rounding() const {
    if (!rounds_input || !is_integer(matrix->format.values)) return Rounding::none;
    return matrix->format.rotated ? Rounding::rotated : Rounding::plain;
  }
  bool reads_directly(Rounding input) const { return matrix->order.empty() && input == rounding(); }
};

// out = activation(main(x)) * up(x) + residual, of which all but main is optional.
// The matrices may stack several experts' rows, each expert's padded to whole panels.
struct Product {
  const Buffer* x;
  Projection main;
  std::optional<Activation> activation;
  std::optional<Projection> up;
  const Buffer* residual;
  const Buffer* out;
  std::optional<Clamp> clamp{};  // with `up`, in place of the activation and the multiplication

  int num_panels() const { return ceil_div(out->width, kLanes); }  // of one expert
  std::vector<const Projection*> projections() const { return up ? std::vector{&main, &*up} : std::vector{&main}; }
  void check(int num_experts) const;
};

struct RowRange {
  int first, count;
  int expert = 0;

  bool operator==(const RowRange&) const = default;
};

class ProductTasks {
 public:
  void clear() {
    strips_.clear();
    stagings_.clear();
    adaptable_.clear();
  }
  // Of the product's panels, those of one part.
  void add(const Product& product, RowRange rows, Part part = {});
  // Gives each thread an equal share of all that was added, in order, and cuts the shares into tasks.
  void cut(int num_threads);
  // `slots` has each row's adapter, or is empty.
  void run(Runtime& runtime, std::span<const int> slots = {});
  Work work() const;
  std::span<const ThreadPool::Bytes> first_reads() const { return first_reads_; }

  // For a loop that has other tasks too: prepare(), and then run_task() for each.
  void prepare(Runtime& runtime, std::span<const int> slots);
  void run_task(Runtime& runtime, int index, std::span<const int> slots, int thread) const;
  std::span<const int> share_ends() const { return share_ends_; }
  int part_of(int task) const { return tasks_[task].part; }

 private:
  struct Task {
    const Product* product;
    RowRange rows;
    int first_panel, num_panels;
    bool is_first_block;  // of rows: later ones are not charged for reading the weights
    int part;
  };
  struct Staging {
    const Buffer* x;
    const Projection* projection;
    RowRange rows;
  };
  // down(x), for some rows of one adapter.
  struct Shrinking : Staging {
    const Delta* delta;
  };

  static double panel_cost(const Task& strip);
  void cut_shrinkings(std::span<const int> slots);
  static void run_shrinking(Runtime& runtime, const Shrinking& shrinking, int thread);
  static void run_staging(Runtime& runtime, const Staging& staging, int thread);

  std::vector<Staging> stagings_, adaptable_;
  std::vector<Shrinking> shrinkings_;
  std::vector<Task> strips_;  // a block of rows by all the panels of a part
  std::vector<Task> tasks_;
  std::vector<int> share_ends_;
  std::vector<ThreadPool::Bytes> first_reads_;  // of each share
};

}  // namespace headrace
