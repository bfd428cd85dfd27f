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
struct Product {
  const Buffer* x;
  Projection main;
  std::optional<Activation> activation;
  std::optional<Projection> up;
  const Buffer* residual;
  const Buffer* out;
};

// Products that do not read each other's results, such as a layer's Q, K and V.
class MatmulStage : public Stage {
 public:
  // False if the product must wait for this stage to finish.
  bool accepts(const Product& product) const;
  void append(Product product);
  void run(const Step& step) override;

 private:
  struct Task {
    const Product* product;
    int first_row, num_rows;
    int first_panel, num_panels;
  };

  void cut_tasks(int num_rows, int num_threads);
  static void run_task(Runtime& runtime, const Task& task, int thread);

  std::vector<Product> products_;
  std::vector<Task> tasks_;
  int num_task_rows_ = 0;  // the row count that tasks_ was cut for
};

}  // namespace headrace
