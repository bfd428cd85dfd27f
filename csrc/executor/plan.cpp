#include "executor/plan.h"

#include <algorithm>
#include <cmath>

#include "executor/attention_stage.h"
#include "executor/scalar_math.h"

namespace headrace {

int Plan::buffer(int width, bool grouped) {
  buffers_.emplace_back(in_tail_ ? max_tail_rows() : max_rows_, width, grouped);
  return static_cast<int>(buffers_.size()) - 1;
}

void Plan::begin_tail() {
  require(!in_tail_, "one tail");
  in_tail_ = true;
  num_body_buffers_ = static_cast<int>(buffers_.size());
}

void Plan::finish(int output) {
  require(in_tail_ && !output_, "one output, in the tail");
  output_ = &floats(output);
}

const Buffer& Plan::any(int id) const {
  require(id >= 0 && size_t(id) < buffers_.size(), "a buffer of this plan");
  return buffers_[id];
}

const Buffer& Plan::floats(int id) const {
  require(!any(id).grouped, "a float buffer");
  return any(id);
}

const Buffer& Plan::floats(int id, int width) const {
  require(floats(id).width == width, "buffers of matching widths");
  return floats(id);
}

Plan::Stages& Plan::stages() {
  require(!output_, "no op after the output");
  return in_tail_ ? tail_ : body_;
}

template <class Kind>
static Kind* last_stage(const Plan::Stages& stages) {
  return stages.empty() ? nullptr : dynamic_cast<Kind*>(stages.back().get());
}

void Plan::append(RowStage::Op op) {
  if (!last_stage<RowStage>(stages())) stages().push_back(std::make_unique<RowStage>());
  last_stage<RowStage>(stages())->append(std::move(op));
}

void Plan::embed(std::shared_ptr<Matrix> table, int out) {
  require(table && !in_tail_, "an embedding table, in the body");
  num_token_ids_ = std::min(num_token_ids_, table->num_outputs);
  append([table, &to = floats(out, table->num_inputs)](const Step& step, int row) {
    step.runtime.kernels.read_row(table->panels(0, table->num_panels()), step.rows[row].token_id, to.floats(row));
  });
}

void Plan::norm(int x, std::vector<float> weight, std::vector<float> bias, float eps, bool centered, int out) {
  const Buffer &from = floats(x), &to = floats(out, from.width);
  require(!weight.empty() && from.width % weight.size() == 0 && (bias.empty() || bias.size() == weight.size()),
          "norm weights that divide the row");
  append([=, &from, &to](const Step& step, int row) {
    const int size = static_cast<int>(weight.size());
    for (int i = 0; i < from.width; i += size) {
      step.runtime.kernels.norm(from.floats(row) + i, size, weight.data(), bias.empty() ? nullptr : bias.data(), eps,
                                centered, to.floats(row) + i);
    }
  });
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
void Plan::mul(int a, int b, int out) { elementwise(a, b, out, &Kernels::mul); }

void Plan::quantize(int x, int out) {
  const Buffer &to = any(out), &from = floats(x, to.width);
  require(to.grouped, "a grouped buffer to quantise into");
  append([&from, &to](const Step& step, int row) {
    step.runtime.kernels.quantize(from.floats(row), from.width, to.groups(row));
  });
}

void Plan::take_rows(int x, int out) {
  require(x < num_body_buffers_ && out >= num_body_buffers_, "rows taken from the body into the tail");
  const Buffer &from = floats(x), &to = floats(out, from.width);
  append([&from, &to](const Step& step, int row) {
    std::copy_n(from.floats(step.taken[row]), from.width, to.floats(row));
  });
}

void Plan::angles(std::vector<float> frequencies, int out) {
  const Buffer& to = floats(out);
  require(!in_tail_ && size_t(to.width) == 2 * frequencies.size(),
          "a cosine and a sine for each frequency, in the body");
  require(std::ranges::all_of(frequencies, [](float f) { return std::abs(f) <= 1e6f; }), "finite frequencies");
  append([frequencies, &to](const Step& step, int row) {
    for (size_t i = 0; i < frequencies.size(); ++i) {
      // The angle is rounded to float32 first, as it was when the models were trained.
      const auto [cosine, sine] = cosine_and_sine(static_cast<float>(step.rows[row].position) * frequencies[i]);
      to.floats(row)[i] = static_cast<float>(cosine);
      to.floats(row)[frequencies.size() + i] = static_cast<float>(sine);
    }
  });
}

void Plan::rope(int x, int angles, int head_dim, int out) {
  const Buffer &from = floats(x), &table = floats(angles), &to = floats(out, from.width);
  require(table.width % 2 == 0 && table.width <= head_dim && from.width % head_dim == 0 && x != out,
          "whole heads, at least as wide as their angles");
  append([=, &from, &table, &to](const Step& step, int row) {
    const int num_pairs = table.width / 2;
    if (table.width < head_dim) std::copy_n(from.floats(row), from.width, to.floats(row));
    for (int i = 0; i < from.width; i += head_dim) {
      step.runtime.kernels.rotate_pairs(from.floats(row) + i, table.floats(row), table.floats(row) + num_pairs,
                                        num_pairs, to.floats(row) + i);
    }
  });
}

void Plan::linear(int x, Projection main, std::optional<Activation> activation, std::optional<Projection> up,
                  std::optional<int> residual, int out) {
  Product product{&any(x),  std::move(main), activation, std::move(up), residual ? &floats(*residual) : nullptr,
                  &any(out)};
  const MatmulStage* last = last_stage<MatmulStage>(stages());
  if (!last || !last->accepts(product)) stages().push_back(std::make_unique<MatmulStage>());
  last_stage<MatmulStage>(stages())->append(std::move(product));
}

void Plan::attention(int q, int k, int v, int head_dim, float scale, Format cache_format, int out) {
  const Buffer &queries = floats(q), &keys = floats(k), &values = floats(v, keys.width),
               &to = floats(out, queries.width);
  require(!in_tail_ && out != q, "attention in the body, apart from its queries");
  require(keys.width % checked_size(head_dim) == 0 && queries.width % keys.width == 0, "whole groups of whole heads");
  require(cache_format == Format::float32 || cache_format == Format::float16, "a float32 or float16 cache");
  const AttentionShape shape{{cache_format, head_dim}, queries.width / head_dim, keys.width / head_dim, block_bytes_};
  block_bytes_ = shape.head_offset(shape.num_kv_heads);
  append([=, &keys, &values](const Step& step, int row) {
    const Row& token = step.rows[row];
    for (int head = 0; head < shape.num_kv_heads; ++head) {
      step.runtime.kernels.store_key_value(
          shape.head, keys.floats(row) + head * head_dim, values.floats(row) + head * head_dim,
          step.cache.at(token.block_id, shape.head_offset(head)), token.position % kBlockTokens);
    }
  });
  stages().push_back(std::make_unique<AttentionStage>(shape, scale, queries, to, partials_));
}

}  // namespace headrace
