#include "executor/matmul_stage.h"

#include <algorithm>

namespace headrace {
namespace {

constexpr size_t kRowBlockBytes = 192 << 10;  // activations that stay in L2 while the panels pass
constexpr int kRowBlockUnit = 12;             // a multiple of every kernel's tile height
constexpr int kTaskOutputs = 16 << 10;        // rows times columns that stay in L2 until they are finished
constexpr int kTasksPerThread = 4;

void check_projection(const Projection& projection, const Product& product) {
  const Matrix* matrix = projection.matrix.get();
  require(matrix && matrix->num_inputs == product.x->width && matrix->num_outputs == product.out->width,
          "a matrix that fits its input and output");
  require(is_integer(matrix->format) || !product.x->grouped, "float activations for a float matrix");
  require(projection.bias.empty() || projection.bias.size() == size_t(matrix->num_outputs), "one bias for each output");
}

}  // namespace

bool MatmulStage::accepts(const Product& product) const {
  return std::ranges::none_of(products_, [&](const Product& earlier) {
    return earlier.out == product.x || earlier.out == product.residual || earlier.out == product.out ||
           earlier.x == product.out || earlier.residual == product.out;
  });
}

void MatmulStage::append(Product product) {
  check_projection(product.main, product);
  if (product.up) check_projection(*product.up, product);
  require(!product.residual || product.residual->width == product.out->width, "a residual as wide as the output");
  require(product.out != product.x && product.out != product.residual, "a product's output apart from its inputs");
  products_.push_back(std::move(product));
  num_task_rows_ = 0;
}

void MatmulStage::cut_tasks(int num_rows, int num_threads) {
  tasks_.clear();
  int stage_panels = 0;
  for (const Product& product : products_) stage_panels += product.main.matrix->num_panels();
  for (const Product& product : products_) {
    const size_t row_bytes = product.x->stride * (product.x->grouped ? sizeof(ActivationGroup) : sizeof(float));
    const int num_blocks = ceil_div(num_rows, std::clamp<int>(kRowBlockBytes / row_bytes, 64, 128));
    const int block_rows = std::min(num_rows, round_up(ceil_div(num_rows, num_blocks), kRowBlockUnit));
    const int for_balance = ceil_div(stage_panels, ceil_div(kTasksPerThread * num_threads, num_blocks));
    const int wanted = std::min(for_balance, kTaskOutputs / kLanes / block_rows);
    // Pairs of panels make whole activation groups; fours fill the streams of a one-row tile.
    const int task_panels = round_up(wanted, wanted > 2 ? 4 : 2);
    const int num_panels = product.main.matrix->num_panels();
    for (int row = 0; row < num_rows; row += block_rows) {
      for (int panel = 0; panel < num_panels; panel += task_panels) {
        tasks_.push_back(
            {&product, row, std::min(block_rows, num_rows - row), panel, std::min(task_panels, num_panels - panel)});
      }
    }
  }
  num_task_rows_ = num_rows;
}

void MatmulStage::run(const Step& step) {
  ThreadPool& pool = step.runtime.pool;
  if (num_task_rows_ != step.num_rows) cut_tasks(step.num_rows, pool.num_threads());
  pool.run(static_cast<int>(tasks_.size()),
           [&](int task, int thread) { run_task(step.runtime, tasks_[task], thread); });
}

void MatmulStage::run_task(Runtime& runtime, const Task& task, int thread) {
  const Kernels& kernels = runtime.kernels;
  const Product& product = *task.product;
  const Buffer &x = *product.x, &out = *product.out;
  const int column = task.first_panel * kLanes, padded_width = task.num_panels * kLanes;
  const int width = std::min(padded_width, out.width - column);

  const size_t block_floats = size_t(task.num_rows) * padded_width;
  float* up = runtime.scratch(thread, 2 * block_floats + size_t(x.width) * kLanes);
  float* main = out.grouped ? up + block_floats : out.floats(task.first_row) + column;
  const size_t main_stride = out.grouped ? padded_width : out.stride;

  const auto project = [&](const Projection& projection, float* to, size_t stride) {
    const Panels panels = projection.matrix->panels(task.first_panel, task.num_panels);
    if (x.grouped) {
      kernels.multiply_groups(panels, x.groups(task.first_row), task.num_rows, to, stride);
    } else {
      kernels.multiply_floats(panels, x.floats(task.first_row), x.stride, task.num_rows, to, stride,
                              up + 2 * block_floats);
    }
    if (projection.bias.empty()) return;
    for (int i = 0; i < task.num_rows; ++i, to += stride) kernels.add(to, &projection.bias[column], width, to);
  };
  project(product.main, main, main_stride);
  if (product.up) project(*product.up, up, padded_width);

  for (int i = 0; i < task.num_rows; ++i) {
    float* values = main + i * main_stride;
    const int row = task.first_row + i;
    if (product.activation) kernels.activate(*product.activation, values, width, values);
    if (product.up) kernels.mul(values, up + i * padded_width, width, values);
    if (product.residual) kernels.add(values, product.residual->floats(row) + column, width, values);
    if (out.grouped) kernels.quantize(values, width, out.groups(row) + column / kGroupSize);
  }
}

}  // namespace headrace
