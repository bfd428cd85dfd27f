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
  std::span<const ThreadPool::Bytes> first_reads() const override { return tasks_.first_reads(); }

  void append(Product product) {
    product.check(1);
    products_.push_back(std::move(product));
  }

  // The step's tasks, in the order of `num_parts` parts of every product's outputs.
  ProductTasks& tasks_for(const Step& step, int num_parts) {
    const Cut wanted{{step.first_row, step.num_rows}, step.runtime.pool.num_threads(), num_parts};
    if (wanted == cut_) return tasks_;
    cut_ = {};
    tasks_.clear();
    for (int part = 0; part < num_parts; ++part) {
      for (const Product& product : products_) tasks_.add(product, wanted.rows, {part, num_parts});
    }
    tasks_.cut(wanted.num_threads);
    cut_ = wanted;
    return tasks_;
  }

  void run(const Step& step) override { tasks_for(step, 1).run(step.runtime, step.slots); }

 private:
  struct Cut {
    RowRange rows;
    int num_threads, num_parts;

    bool operator==(const Cut&) const = default;
  };

  std::vector<Product> products_;
  ProductTasks tasks_;
  Cut cut_{};  // that tasks_ was cut for
};

}  // namespace headrace
