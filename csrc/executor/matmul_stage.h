#pragma once

#include <algorithm>

#include "executor/product.h"

namespace headrace {

// Products that do not read each other's results, such as a layer's Q, K and V.
class MatmulStage : public Stage {
 public:
  // False if the product must wait for this stage to finish.
  bool accepts(const Product& product) const {
    return std::ranges::none_of(products_, [&](const Product& earlier) {
      return earlier.out == product.x || earlier.out == product.residual || earlier.out == product.out ||
             earlier.x == product.out || earlier.residual == product.out;
    });
  }

  const std::vector<Product>& products() const { return products_; }
  Work work() const override { return tasks_.work(); }

  void append(Product product) {
    product.check(1);
    num_panels_ += product.num_panels();
    products_.push_back(std::move(product));
  }

  void run(const Step& step) override {
    if (const RowRange rows{step.first_row, step.num_rows}; rows != task_rows_) {
      task_rows_ = {-1, 0};
      tasks_.clear();
      for (const Product& product : products_) tasks_.add(product, rows, num_panels_, step.runtime.pool.num_threads());
      task_rows_ = rows;
    }
    tasks_.run(step.runtime, step.slots);
  }

 private:
  std::vector<Product> products_;
  int num_panels_ = 0;
  ProductTasks tasks_;
  RowRange task_rows_{};  // that tasks_ was cut for
};

}  // namespace headrace
