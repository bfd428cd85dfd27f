// A matrix product with its epilogue, and the tasks that it is cut into.
#pragma once

#include <memory>
#include <optional>

#include "executor/matrix.h"
#include "executor/stage.h"

namespace headrace {

struct Projection {
  std::shared_ptr<Matrix> matrix;
  std::vector<float> bias;  // empty if there is none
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

  int num_panels() const { return ceil_div(out->width, kLanes); }  // of one expert
  void check(int num_experts) const;
};

struct RowRange {
  int first, count;
  int expert = 0;
};

class ProductTasks {
 public:
  void clear() { tasks_.clear(); }
  // `loop_panels` counts the panels of everything that will run together, among which the threads are shared.
  void add(const Product& product, RowRange rows, int loop_panels, int num_threads);
  void run(Runtime& runtime) const;

 private:
  struct Task {
    const Product* product;
    RowRange rows;
    int first_panel, num_panels;
  };

  static void run_task(Runtime& runtime, const Task& task, int thread);

  std::vector<Task> tasks_;
};

}  // namespace headrace
