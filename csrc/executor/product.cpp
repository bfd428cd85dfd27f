#include "executor/product.h"

#include <algorithm>
#include <cmath>

namespace headrace {

constexpr size_t kRowBlockBytes = 192 << 10;  // activations that stay in L2 while the panels pass
constexpr int kRowBlockUnit = 12;             // whole tiles of 4 or 6 rows
constexpr int kTaskOutputs = 16 << 10;        // rows times columns that stay in L2 until they are finished
constexpr int kTilePanels = 4;                // which fill the streams of a one-row tile
constexpr int kTaper = 3;                     // a task is this fraction of what is left of its share
constexpr int kReadingRows = 3;  // reading a weight costs about as much as multiplying this many rows by it
constexpr int kStagingRows = 16;
constexpr int kMaxSerialStagings = 4;
constexpr int kShrinkingRows = 48;

void Product::check(int num_experts) const {
  for (const Projection* projection : projections()) {
    const Matrix* matrix = projection->matrix.get();
    require(matrix->reads(x->width, num_experts) && matrix->num_panels() == int64_t{num_experts} * num_panels(),
            "a matrix that fits its input and output");
    require(!projection->staged || !x->grouped, "float activations, or groups as the matrix reads them");
    require(projection->bias.empty() || projection->bias.size() == size_t(out->width) * num_experts,
            "as many biases as outputs", projection->bias.size());
    const Deltas* deltas = projection->deltas.get();
    require(!deltas || (!x->grouped && !deltas->is_table && deltas->num_experts == num_experts &&
                        deltas->num_outputs == out->width && deltas->num_inputs == x->width),
            "adapters that fit their product, on floats");
  }
  require(!residual || residual->width == out->width, "a residual as wide as the output");
  require(out != x && out != residual, "a product's output apart from its inputs");
}

void ProductTasks::add(const Product& product, RowRange rows, Part part) {
  if (!rows.count) return;
  for (const Projection* projection : product.projections()) {
    if (part.index > 0) break;  // the first part has prepared the input for all
    if (projection->deltas) adaptable_.push_back({product.x, projection, rows});
    for (int row = 0; projection->staged && row < rows.count; row += kStagingRows) {
      stagings_.push_back(
          {product.x, projection, {rows.first + row, std::min(kStagingRows, rows.count - row), rows.expert}});
    }
  }
  const int num_blocks = ceil_div(rows.count, std::clamp<int>(kRowBlockBytes / product.x->row_bytes(), 64, 128));
  const int block_rows = std::min(rows.count, round_up(ceil_div(rows.count, num_blocks), kRowBlockUnit));
  const int num_panels = part.size(product.num_panels());
  for (int row = 0; row < rows.count; row += block_rows) {
    const RowRange block{rows.first + row, std::min(block_rows, rows.count - row), rows.expert};
    strips_.push_back({&product, block, part.index * num_panels, num_panels, row == 0, part.index});
  }
}

double ProductTasks::panel_cost(const Task& strip) {
  const Matrix& matrix = *strip.product->main.matrix;
  return double(matrix.num_inputs) * (strip.product->up ? 2 : 1) * (strip.rows.count + kReadingRows);
}

// A share's tasks taper. The first are long streams of memory. The last are small, and thieves take those first, so
// the threads end together even if one of them runs at a third of the others' speed.
void ProductTasks::cut(int num_threads) {
  tasks_.clear();
  share_ends_.clear();
  double total = 0, dealt = 0;
  for (const Task& strip : strips_) total += panel_cost(strip) * strip.num_panels;
  for (const Task& strip : strips_) {
    const double cost = panel_cost(strip);
    const int most = round_up(std::max(1, kTaskOutputs / kLanes / strip.rows.count), kTilePanels);
    // Small shares end between tiles, so that every thread has one. Pairs of panels make whole activation groups.
    const int unit = total / num_threads >= 4 * kTilePanels * cost ? kTilePanels : strip.product->out->grouped ? 2 : 1;
    for (int panel = 0; panel < strip.num_panels;) {
      const int share = static_cast<int>(share_ends_.size());
      const double rest = (total * (share + 1) / num_threads - dealt) / cost;
      const int num_left = static_cast<int>(std::lround(std::clamp<double>(rest, 0, kMaxSize) / unit)) * unit;
      if (num_left == 0 && share + 1 < num_threads) {
        share_ends_.push_back(static_cast<int>(tasks_.size()));
        continue;
      }
      const int tapered = num_threads == 1 ? most : round_up(ceil_div(num_left, kTaper), kTilePanels);
      Task& task = tasks_.emplace_back(strip);
      task.first_panel += panel;
      task.num_panels = std::min({std::max(unit, std::min(tapered, num_left)), most, strip.num_panels - panel});
      panel += task.num_panels;
      dealt += cost * task.num_panels;
    }
  }
  share_ends_.resize(num_threads, static_cast<int>(tasks_.size()));
  first_reads_.assign(num_threads, {});
  for (int share = 0, first = 0; share < num_threads; first = share_ends_[share++]) {
    if (first == share_ends_[share]) continue;
    const Task& task = tasks_[first];
    const Panels panels = task.product->main.matrix->panels(
        task.rows.expert * task.product->num_panels() + task.first_panel, task.num_panels);
    first_reads_[share] = {panels.data, panels.num_panels * panel_bytes(panels.format, panels.num_inputs)};
  }
}

void ProductTasks::cut_shrinkings(std::span<const int> slots) {
  shrinkings_.clear();
  for (const auto& [x, projection, rows] : slots.empty() ? std::span<const Staging>() : adaptable_) {
    const auto add = [&, x = x, projection = projection, expert = rows.expert](const Delta& delta, int first,
                                                                               int count) {
      projection->deltas->reserve(first + count, delta.rank());
      for (int row = 0; delta.down && row < count; row += kShrinkingRows)
        shrinkings_.push_back({{x, projection, {first + row, std::min(kShrinkingRows, count - row), expert}}, &delta});
    };
    for_each_delta(projection->deltas.get(), slots, rows.first, rows.count, add);
  }
}

void ProductTasks::prepare(Runtime& runtime, std::span<const int> slots) {
  cut_shrinkings(slots);
  const int num_stagings = static_cast<int>(stagings_.size());
  // Rounding one row for each of a few products is quicker than a barrier.
  if (shrinkings_.empty() && num_stagings <= kMaxSerialStagings &&
      std::ranges::all_of(stagings_, [](const Staging& staging) { return staging.rows.count == 1; })) {
    for (const Staging& staging : stagings_) run_staging(runtime, staging, 0);
    return;
  }
  runtime.pool.run(num_stagings + static_cast<int>(shrinkings_.size()), [&](int task, int thread) {
    if (task < num_stagings) return run_staging(runtime, stagings_[task], thread);
    run_shrinking(runtime, shrinkings_[task - num_stagings], thread);
  });
}

void ProductTasks::run(Runtime& runtime, std::span<const int> slots) {
  prepare(runtime, slots);
  const auto run_one = [&](int task, int thread) { run_task(runtime, task, slots, thread); };
  if (tasks_.size() <= 1) return runtime.pool.run(static_cast<int>(tasks_.size()), run_one);
  runtime.pool.run_shares(share_ends_, run_one);
}

void ProductTasks::run_shrinking(Runtime& runtime, const Shrinking& shrinking, int thread) {
  const Buffer& x = *shrinking.x;
  const Deltas& deltas = *shrinking.projection->deltas;
  const auto [first, count, expert] = shrinking.rows;
  const int num_panels = ceil_div(shrinking.delta->rank(), kLanes);
  runtime.kernels.multiply_floats(shrinking.delta->down->panels(expert * num_panels, num_panels), x.floats(first),
                                  x.stride, count, deltas.shrunk(first), deltas.stride(),
                                  runtime.scratch(thread, x.stride * kLanes));
}

Work ProductTasks::work() const {
  Work work;
  for (const Task& task : tasks_) {
    for (const Projection* projection : task.product->projections()) {
      const bool in_integers = projection->rounding() != Rounding::none;
      work.add(projection->matrix->panels(0, task.num_panels), task.rows.count, in_integers, task.is_first_block);
    }
  }
  return work;
}

void ProductTasks::run_staging(Runtime& runtime, const Staging& staging, int thread) {
  const Buffer& to = *staging.projection->staged;
  const std::vector<int>& orders = staging.projection->matrix->order;
  for (int row = staging.rows.first; row < staging.rows.first + staging.rows.count; ++row) {
    const float* values = staging.x->floats(row);
    if (!orders.empty()) {
      const int* order = &orders[size_t(staging.rows.expert) * to.width];
      float* ordered = to.grouped ? runtime.scratch(thread, to.width) : to.floats(row);
      for (int i = 0; i < to.width; ++i) ordered[i] = order[i] < 0 ? 0 : values[order[i]];
      values = ordered;
    }
    if (to.grouped) runtime.kernels.quantize(values, to.width, to.rounding, to.groups(row));
  }
}

void ProductTasks::run_task(Runtime& runtime, int index, std::span<const int> slots, int thread) const {
  const Task& task = tasks_[index];
  const Kernels& kernels = runtime.kernels;
  const Product& product = *task.product;
  const Buffer& out = *product.out;
  const auto depth_of = [&](const Projection& one) {
    return std::max(
        {one.matrix->num_inputs, product.x->width, one.deltas ? static_cast<int>(one.deltas->stride()) : 0});
  };
  const int depth = std::max(depth_of(product.main), product.up ? depth_of(*product.up) : 0);
  const int column = task.first_panel * kLanes, padded_width = task.num_panels * kLanes;
  const int width = std::min(padded_width, out.width - column);

  const size_t block_floats = size_t(task.rows.count) * padded_width;
  float* up = runtime.scratch(thread, 3 * block_floats + size_t(round_up(depth, kGroupSize)) * kLanes);
  float *expanded = up + 2 * block_floats, *scratch = up + 3 * block_floats;
  float* main = out.grouped ? up + block_floats : out.floats(task.rows.first) + column;
  const size_t main_stride = out.grouped ? padded_width : out.stride;

  const auto project = [&](const Projection& projection, float* to, size_t stride) {
    const auto own = [&](const std::shared_ptr<Matrix>& matrix) {
      return matrix->panels(task.rows.expert * product.num_panels() + task.first_panel, task.num_panels);
    };
    const auto add = [&](float* sums, int count, const float* terms, size_t term_stride) {
      for (int i = 0; i < count; ++i) kernels.add(sums + i * stride, terms + i * term_stride, width, sums + i * stride);
    };
    const Buffer& x = projection.staged ? *projection.staged : *product.x;
    const auto [first_row, num_rows, expert] = task.rows;
    if (x.grouped) {
      kernels.multiply_groups(own(projection.matrix), x.groups(first_row), num_rows, to, stride, scratch);
    } else {
      kernels.multiply_floats(own(projection.matrix), x.floats(first_row), x.stride, num_rows, to, stride, scratch);
    }
    if (!projection.bias.empty()) add(to, num_rows, &projection.bias[size_t(expert) * out.width + column], 0);
    const Deltas* deltas = projection.deltas.get();
    for_each_delta(deltas, slots, first_row, num_rows, [&](const Delta& delta, int first, int count) {
      float* sums = to + (first - task.rows.first) * stride;
      if (delta.replacement) {
        kernels.multiply_floats(own(delta.replacement), product.x->floats(first), product.x->stride, count, sums,
                                stride, scratch);
        if (!delta.bias.empty()) add(sums, count, &delta.bias[column], 0);
      }
      if (!delta.up) return;
      kernels.multiply_floats(own(delta.up), deltas->shrunk(first), deltas->stride(), count, expanded, padded_width,
                              scratch);
      add(sums, count, expanded, padded_width);
    });
  };
  project(product.main, main, main_stride);
  if (product.up) project(*product.up, up, padded_width);

  for (int i = 0; i < task.rows.count; ++i) {
    float* values = main + i * main_stride;
    const int row = task.rows.first + i;
    if (product.clamp) {
      kernels.clamped_gate(values, up + i * padded_width, *product.clamp, width, values);
    } else {
      if (product.activation) kernels.activate(*product.activation, values, width, values);
      if (product.up) kernels.mul(values, up + i * padded_width, width, values);
    }
    if (product.residual) kernels.add(values, product.residual->floats(row) + column, width, values);
    if (out.grouped) kernels.quantize(values, width, out.rounding, out.groups(row) + column / kGroupSize);
  }
}

}  // namespace headrace
