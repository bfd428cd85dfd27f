// The ops of a plan that need only their own row.
#include <algorithm>
#include <cmath>

#include "executor/plan.h"
#include "executor/scalar_math.h"

namespace headrace {

static void read_embedding(const Kernels& kernels, const Matrix& base, const Delta* delta, int token, float* out) {
  const auto whole = [](const Matrix& matrix) { return matrix.panels(0, matrix.num_panels()); };
  kernels.read_row(whole(delta && delta->replacement ? *delta->replacement : base), token, out);
  if (!delta || !delta->up) return;
  const size_t rank = round_up(delta->rank(), kGroupSize), width = round_up(base.num_inputs, kLanes);
  std::vector<float> memory(rank + width + rank * kLanes);
  float *shrunk = memory.data(), *expanded = shrunk + rank;
  kernels.read_row(whole(*delta->down), token, shrunk);
  kernels.multiply_floats(whole(*delta->up), shrunk, 0, 1, expanded, 0, expanded + width);
  kernels.add(out, expanded, base.num_inputs, out);
}

void Plan::embed(std::shared_ptr<Matrix> table, std::shared_ptr<Deltas> deltas, const Bounds& token_bounds, int out,
                 float scale) {
  require(table && table->order.empty() && !in_tail_, "an embedding table in its own order, in the body");
  const std::optional<Deal> tokens = deal(token_bounds);
  require(!tokens || tokens->count() == table->num_outputs, "a row for each of this rank's tokens");
  require(!deltas || (deltas->is_table && deltas->num_experts == 1 && deltas->num_outputs == table->num_outputs &&
                      deltas->num_inputs == table->num_inputs),
          "adapters that fit their table");
  const Buffer& to = floats(out, table->num_inputs);
  num_token_ids_ = std::min(num_token_ids_, tokens ? tokens->total() : table->num_outputs);
  embedding_width_ = table->num_inputs;
  note_slots(deltas.get());
  append([table, deltas, scale, first_token = tokens ? tokens->first() : 0, &to](const Step& step, int row) {
    const auto [chunk, index] = step.rows[row];
    const int token = chunk->token_ids[index] - first_token;
    if (token < 0 || token >= table->num_outputs) return;
    if (const float* media = step.rows[row].media(0, to.width)) {
      std::copy_n(media, to.width, to.floats(row));
    } else if (size_t(index + 1) * to.width <= chunk->embeddings.size()) {
      std::copy_n(&chunk->embeddings[size_t(index) * to.width], to.width, to.floats(row));
    } else {
      const Delta* delta = deltas ? deltas->at(chunk->adapter_slot) : nullptr;
      read_embedding(step.runtime.kernels, *table, delta, token, to.floats(row));
      if (scale != 1) step.runtime.kernels.scale(to.floats(row), scale, to.width, to.floats(row));
    }
  });
  if (tokens) begin(std::make_unique<EmbeddingGatherStage>(*tokens, to));
}

void Plan::lookup(std::shared_ptr<Matrix> table, LookupKey key, int offset, int out) {
  require(table && table->order.empty() && !in_tail_, "a table in its own order, in the body");
  checked_range(offset, -kMaxSize, table->num_outputs - 1, "offsets into a table");
  append([=, &to = floats(out, table->num_inputs)](const Step& step, int row) {
    const Row& at = step.rows[row];
    const int segment = at.chunk->pair_start > 0 && at.position() >= at.chunk->pair_start;
    const int index = key == LookupKey::token ? at.token_id() : key == LookupKey::position ? at.position() : segment;
    checked_range(index, -offset, table->num_outputs - 1 - offset, "rows of a table");
    read_embedding(step.runtime.kernels, *table, nullptr, index + offset, to.floats(row));
  });
}

void Plan::input(int first_column, int num_columns, int out) {
  const Buffer& to = floats(out);
  require(!in_tail_ && first_column >= 0 && first_column <= checked_size(num_columns) - to.width,
          "columns inside the input, in the body");
  append([=, &to](const Step& step, int row) {
    const auto [chunk, index] = step.rows[row];
    require(size_t(index + 1) * num_columns <= chunk->inputs.size(), "an input for every row");
    std::copy_n(&chunk->inputs[size_t(index) * num_columns + first_column], to.width, to.floats(row));
  });
}

void Plan::add_media(std::optional<int> x, int first_column, int out) {
  const Buffer &to = floats(out), *from = x ? &floats(*x, to.width) : nullptr;
  require(!in_tail_ && first_column >= 0, "columns of media, in the body", first_column);
  append([=, &to](const Step& step, int row) {
    const float* media = step.rows[row].media(first_column, to.width);
    require(from || media, "media for every row");
    if (from && media) return step.runtime.kernels.add(from->floats(row), media, to.width, to.floats(row));
    std::copy_n(media ? media : from->floats(row), to.width, to.floats(row));
  });
}

void Plan::clip(int x, float low, float high, int out) {
  append([=, &from = floats(x), &to = floats(out, floats(x).width)](const Step&, int row) {
    const auto clipped = [=](float value) { return value < low ? low : value > high ? high : value; };
    std::transform(from.floats(row), from.floats(row) + to.width, to.floats(row), clipped);
  });
}

void Plan::norm(int x, int size, std::vector<float> weight, std::vector<float> bias, float eps, bool centered,
                int out) {
  const Buffer &from = floats(x), &to = floats(out, from.width);
  const bool is_row_wide = weight.size() == size_t(from.width);
  require(from.width % checked_size(size) == 0 && (is_row_wide || weight.size() == size_t(size)) &&
              (bias.empty() || bias.size() == weight.size()),
          "a count of norm weights that divides the row", weight.size());
  const auto normalize = [=, &from, &to](const Step& step, int row, Part part) {
    for (int i = part.begin(from.width); i < part.end(from.width); i += size) {
      const int first = is_row_wide ? i : 0;
      step.runtime.kernels.norm(from.floats(row) + i, size, &weight[first], bias.empty() ? nullptr : &bias[first], eps,
                                centered, to.floats(row) + i);
    }
  };
  append({normalize, from.width, size, &to, nullptr});
}

void Plan::activate(int x, Activation kind, int out) {
  const Buffer &from = floats(x), &to = floats(out, from.width);
  append([=, &from, &to](const Step& step, int row) {
    step.runtime.kernels.activate(kind, from.floats(row), from.width, to.floats(row));
  });
}

void Plan::elementwise(int a, int b, int out, decltype(&Kernels::add) kernel) {
  const Buffer &to = floats(out), &left = floats(a, to.width), &right = floats(b, to.width);
  append([=, &left, &right, &to](const Step& step, int row) {
    (step.runtime.kernels.*kernel)(left.floats(row), right.floats(row), to.width, to.floats(row));
  });
}

void Plan::add(int a, int b, int out) { elementwise(a, b, out, &Kernels::add); }

static int ratio(const Buffer& wide, const Buffer& narrow) {
  require(wide.width % narrow.width == 0, "a width that divides the other operand's", narrow.width);
  return wide.width / narrow.width;
}

void Plan::mul(int a, int b, int out) {
  const Buffer &from = floats(a), &factors = floats(b), &to = floats(out, from.width);
  if (factors.width == from.width) return elementwise(a, b, out, &Kernels::mul);
  append([&, run = ratio(from, factors)](const Step& step, int row) {
    for (int i = 0; i < factors.width; ++i) {
      step.runtime.kernels.scale(from.floats(row) + i * run, factors.floats(row)[i], run, to.floats(row) + i * run);
    }
  });
}

void Plan::affine(int x, std::vector<float> factors, std::vector<float> bias, int out) {
  const Buffer &from = floats(x), &to = floats(out, from.width);
  require(factors.size() == size_t(to.width) && (bias.empty() || bias.size() == factors.size()),
          "a factor for each column", factors.size());
  append([=, &from, &to](const Step& step, int row) {
    step.runtime.kernels.mul(from.floats(row), factors.data(), to.width, to.floats(row));
    if (!bias.empty()) step.runtime.kernels.add(to.floats(row), bias.data(), to.width, to.floats(row));
  });
}

void Plan::soft_cap(int x, float cap, int out) {
  append([cap, &from = floats(x), &to = floats(out, floats(x).width)](const Step& step, int row) {
    step.runtime.kernels.soft_cap(from.floats(row), cap, to.width, to.floats(row));
  });
}

void Plan::columns(int x, int first, int out) {
  const Buffer &from = floats(x), &to = floats(out);
  require(x != out && first >= 0 && first <= from.width - to.width, "columns inside the row", first);
  append([&, first](const Step&, int row) { std::copy_n(from.floats(row) + first, to.width, to.floats(row)); });
}

void Plan::repeat(int x, int out) {
  const Buffer &from = floats(x), &to = floats(out);
  append([&, count = ratio(to, from)](const Step&, int row) {
    for (int i = 0; i < count; ++i) std::copy_n(from.floats(row), from.width, to.floats(row) + i * from.width);
  });
}

void Plan::sum_runs(int x, int out) {
  const Buffer &from = floats(x), &to = floats(out);
  append([&, run = ratio(from, to)](const Step& step, int row) {
    for (int i = 0; i < to.width; ++i) to.floats(row)[i] = step.runtime.kernels.sum(from.floats(row) + i * run, run);
  });
}

void Plan::add_parts(int x, int out) {
  const Buffer &from = floats(x), &to = floats(out);
  append([&, count = ratio(from, to)](const Step& step, int row) {
    std::copy_n(from.floats(row), to.width, to.floats(row));
    for (int i = 1; i < count; ++i) {
      step.runtime.kernels.add(to.floats(row), from.floats(row) + i * to.width, to.width, to.floats(row));
    }
  });
}

void Plan::quantize(int x, int out) {
  const Buffer &to = any(out), &from = floats(x, to.width);
  require(to.grouped, "a grouped buffer to quantise into");
  append([&from, &to](const Step& step, int row) {
    step.runtime.kernels.quantize(from.floats(row), from.width, to.rounding, to.groups(row));
  });
}

void Plan::take_rows(int x, int out) {
  require(x < num_body_buffers_ && out >= num_body_buffers_, "rows taken from the body into the tail");
  const Buffer &from = floats(x), &to = floats(out, from.width);
  append([&from, &to](const Step& step, int row) {
    std::copy_n(from.floats(step.taken[row]), from.width, to.floats(row));
  });
}

void Plan::angles(Rotation rotation, int out) {
  const Buffer& to = floats(out);
  const size_t n = rotation.frequencies.size();
  require(!in_tail_ && size_t(to.width) == 2 * n, "a cosine and a sine for each frequency, in the body");
  require(
      rotation.axes.size() == n && std::ranges::all_of(rotation.axes, [](int axis) { return axis >= 0 && axis < 3; }),
      "an axis for each frequency");
  require(are_frequencies(rotation.frequencies) && rotation.period > 0 && rotation.offset >= 0 && rotation.lag >= 0 &&
              rotation.lag < kBlockTokens && rotation.offset <= kMaxSize,
          "a finite rotation");
  append([=, &to](const Step& step, int row) {
    const auto [chunk, index] = step.rows[row];
    const std::vector<float>& frequencies = chunk->frequencies.size() == n ? chunk->frequencies : rotation.frequencies;
    for (size_t i = 0; i < n; ++i) {
      const int coordinate = chunk->coordinate(index - rotation.lag, rotation.axes[i]);
      const int position = std::min(coordinate % rotation.period + rotation.offset, rotation.cap);
      // The angle is rounded to float32 first, as it was when the models were trained.
      const auto [cosine, sine] = cosine_and_sine(static_cast<float>(position) * frequencies[i]);
      to.floats(row)[i] = static_cast<float>(cosine * rotation.magnitude);
      to.floats(row)[n + i] = static_cast<float>(sine * rotation.magnitude);
    }
  });
}

void Plan::length_scale(int x, int trained_length, bool dual_chunk, float beta, int out) {
  const Buffer &from = floats(x), &to = floats(out, from.width);
  require(!in_tail_ && trained_length > 1, "a trained length above 1, in the body");
  append([=, &from, &to, trained = logarithm(trained_length)](const Step& step, int row) {
    const int length = std::max(step.rows[row].position() + 1, dual_chunk ? step.rows[row].chunk->prompt_length : 0);
    const double factor = length <= trained_length ? 1
                          : beta != 0              ? 1 + beta * logarithm(1 + (length - 1) / trained_length)
                          : dual_chunk             ? 1 + (logarithm(length) - trained) / 10
                                                   : logarithm(length) / trained;
    step.runtime.kernels.scale(from.floats(row), static_cast<float>(factor), to.width, to.floats(row));
  });
}

void Plan::rope(int x, int angles, int head_dim, int out) {
  const Buffer &from = floats(x), &table = floats(angles), &to = floats(out, from.width);
  require(table.width % 2 == 0 && table.width <= head_dim && from.width % head_dim == 0 && x != out,
          "whole heads, at least as wide as their angles");
  const auto rotate = [=, &from, &table, &to](const Step& step, int row, Part part) {
    const int num_pairs = table.width / 2;
    for (int i = part.begin(from.width); i < part.end(from.width); i += head_dim) {
      if (table.width < head_dim) std::copy_n(from.floats(row) + i, head_dim, to.floats(row) + i);
      step.runtime.kernels.rotate_pairs(from.floats(row) + i, table.floats(row), table.floats(row) + num_pairs,
                                        num_pairs, to.floats(row) + i);
    }
  };
  append({rotate, from.width, head_dim, &to, &table});
}

}  // namespace headrace
