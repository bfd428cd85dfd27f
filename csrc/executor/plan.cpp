#include "executor/plan.h"

#include <algorithm>
#include <cmath>

#include "executor/recurrent_stages.h"
#include "executor/scalar_math.h"

namespace headrace {

int Plan::buffer(int width, Rounding rounding) {
  buffers_.emplace_back(in_tail_ ? max_tail_rows() : max_rows_, width, rounding);
  return static_cast<int>(buffers_.size()) - 1;
}

void Plan::begin_tail() {
  require(!in_tail_, "one tail");
  in_tail_ = true;
  last_ = {};
  num_body_buffers_ = static_cast<int>(buffers_.size());
}

void Plan::finish(std::optional<int> output) {
  require(!is_finished_ && in_tail_ == output.has_value() && (!output || *output >= num_body_buffers_),
          "one output, in the tail");
  output_ = output ? &floats(*output) : nullptr;
  is_finished_ = true;
  if (last_.gather && &last_.gather->gather.to == output_) {
    last_.gather->makes_output = true;
    note_head(last_.before_gather, last_.gather->gather.from, last_.gather->gather.deal.first());
  } else {
    note_head(last_.products, output_, 0);
  }
  last_ = {};
}

void Plan::note_head(const MatmulStage* stage, const Buffer* logits, int first_token) {
  if (stage && stage->products().size() == 1 && stage->products()[0].out == logits) head_ = {stage, first_token};
}

const Buffer& Plan::any(int id) const {
  return buffers_[checked_range(id, 0, static_cast<int>(buffers_.size()) - 1, "buffers")];
}

const Buffer& Plan::floats(int id) const {
  require(!any(id).grouped, "a float buffer", id);
  return any(id);
}

const Buffer& Plan::floats(int id, int width) const {
  require(floats(id).width == width, "a buffer of the other operand's width", floats(id).width);
  return floats(id);
}

void Plan::note_slots(const Deltas* deltas) {
  if (deltas) num_adapter_slots_ = std::min(num_adapter_slots_, deltas->num_slots());
}

std::optional<Deal> Plan::deal(const Bounds& bounds) const {
  return bounds.empty() ? std::nullopt : std::optional(Deal(tensor_, bounds));
}

Plan::Stages& Plan::stages() {
  require(!is_finished_, "no op after the output");
  return in_tail_ ? tail_ : body_;
}

template <class Kind>
Kind* Plan::begin(std::unique_ptr<Kind> stage) {
  Kind* begun = stage.get();
  stage->name = name_;
  stages().push_back(std::move(stage));
  last_ = {};
  return begun;
}

RowStage& Plan::row_stage() {
  if (!last_.rows) {
    MatmulStage* before = last_.products;
    last_.rows = begin(std::make_unique<RowStage>());
    last_.before_rows = before;
  }
  return *last_.rows;
}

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

void Plan::embed(std::shared_ptr<Matrix> table, std::shared_ptr<Deltas> deltas, const Bounds& token_bounds, int out) {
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
  append([table, deltas, first_token = tokens ? tokens->first() : 0, &to](const Step& step, int row) {
    const auto [chunk, index] = step.rows[row];
    const int token = chunk->token_ids[index] - first_token;
    if (token < 0 || token >= table->num_outputs) return;
    if (size_t(index + 1) * to.width <= chunk->embeddings.size()) {
      std::copy_n(&chunk->embeddings[size_t(index) * to.width], to.width, to.floats(row));
    } else {
      const Delta* delta = deltas ? deltas->at(chunk->adapter_slot) : nullptr;
      read_embedding(step.runtime.kernels, *table, delta, token, to.floats(row));
    }
  });
  if (tokens) begin(std::make_unique<EmbeddingGatherStage>(*tokens, to));
}

void Plan::input(int first_column, int num_columns, int out) {
  const Buffer& to = floats(out);
  require(!in_tail_ && first_column >= 0 && first_column <= checked_size(num_columns) - to.width,
          "columns inside the input, in the body");
  embedding_width_ = num_columns;
  append([=, &to](const Step& step, int row) {
    const auto [chunk, index] = step.rows[row];
    require(size_t(index + 1) * num_columns <= chunk->embeddings.size(), "an input for every row");
    std::copy_n(&chunk->embeddings[size_t(index) * num_columns + first_column], to.width, to.floats(row));
  });
}

void Plan::norm(int x, std::vector<float> weight, std::vector<float> bias, float eps, bool centered, int out) {
  const Buffer &from = floats(x), &to = floats(out, from.width);
  require(!weight.empty() && from.width % weight.size() == 0 && (bias.empty() || bias.size() == weight.size()),
          "a count of norm weights that divides the row", weight.size());
  const int size = static_cast<int>(weight.size());
  const auto normalize = [=, &from, &to](const Step& step, int row, Part part) {
    for (int i = part.begin(from.width); i < part.end(from.width); i += size) {
      step.runtime.kernels.norm(from.floats(row) + i, size, weight.data(), bias.empty() ? nullptr : bias.data(), eps,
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

void Plan::mul(int a, int b, int out) {
  if (floats(b).width > 1) return elementwise(a, b, out, &Kernels::mul);
  append([&from = floats(a), &factors = floats(b), &to = floats(out, floats(a).width)](const Step& step, int row) {
    step.runtime.kernels.scale(from.floats(row), *factors.floats(row), to.width, to.floats(row));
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
  require(are_frequencies(rotation.frequencies) && rotation.period > 0 && rotation.offset >= 0 &&
              rotation.offset <= kMaxSize,
          "a finite rotation");
  append([=, &to](const Step& step, int row) {
    const auto [chunk, index] = step.rows[row];
    const std::vector<float>& frequencies = chunk->frequencies.size() == n ? chunk->frequencies : rotation.frequencies;
    for (size_t i = 0; i < n; ++i) {
      const int coordinate =
          chunk->coordinates.empty() ? chunk->start + index : chunk->coordinates[3 * index + rotation.axes[i]];
      const int position = std::min(coordinate % rotation.period + rotation.offset, rotation.cap);
      // The angle is rounded to float32 first, as it was when the models were trained.
      const auto [cosine, sine] = cosine_and_sine(static_cast<float>(position) * frequencies[i]);
      to.floats(row)[i] = static_cast<float>(cosine * rotation.magnitude);
      to.floats(row)[n + i] = static_cast<float>(sine * rotation.magnitude);
    }
  });
}

void Plan::length_scale(int x, int trained_length, bool dual_chunk, int out) {
  const Buffer &from = floats(x), &to = floats(out, from.width);
  require(!in_tail_ && trained_length > 1, "a trained length above 1, in the body");
  append([=, &from, &to, trained = logarithm(trained_length)](const Step& step, int row) {
    const int length = std::max(step.rows[row].position() + 1, dual_chunk ? step.rows[row].chunk->prompt_length : 0);
    const double factor = length <= trained_length ? 1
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

const Buffer& Plan::shared_rows(int role, int copies, int width, Rounding rounding) {
  require(int64_t{checked_size(copies)} * max_rows_ <= kMaxSize, "at most 2^24 routed rows");
  return shared_rows_.try_emplace({role, copies, width, rounding}, copies * max_rows_, width, rounding).first->second;
}

// Takes the roles `role` and `role + 1`.
Product Plan::staged(Product product, int role, int copies) {
  for (Projection* projection : {&product.main, product.up ? &*product.up : nullptr}) {
    if (!projection) continue;
    note_slots(projection->deltas.get());
    if (!projection->reads_directly(product.x->rounding)) {
      projection->staged = &shared_rows(role++, copies, projection->matrix->num_inputs, projection->rounding());
    }
  }
  return product;
}

void Plan::linear(int x, Projection main, std::optional<Activation> activation, std::optional<Projection> up,
                  std::optional<int> residual, int out) {
  Product product{&any(x),  std::move(main), activation, std::move(up), residual ? &floats(*residual) : nullptr,
                  &any(out)};
  if (!last_.products || !last_.products->accepts(product)) last_.products = begin(std::make_unique<MatmulStage>());
  MatmulStage& stage = *last_.products;
  stage.append(staged(std::move(product), 2 * static_cast<int>(stage.products().size()), 1));
}

void Plan::attention(const std::vector<int>& query_ids, int k, int v, int head_dim, float scale, Visibility visibility,
                     CacheFormat key_format, CacheFormat value_format, int table, int out) {
  const Buffer &keys = floats(k), &values = floats(v, keys.width), &to = floats(out);
  require(!in_tail_ && std::ranges::count(query_ids, out) == 0, "attention in the body, apart from its queries");
  require(query_ids.size() == (visibility.chunk_length ? 3 : 1), "three queries under dual chunks, and otherwise one");
  require(std::min(visibility.window, visibility.chunk_length) == 0 &&
              std::max(visibility.window, visibility.chunk_length) <= kMaxSize,
          "a window or dual chunks, not both");
  AttentionStage::Queries queries{};
  for (size_t i = 0; i < query_ids.size(); ++i) queries[i] = &floats(query_ids[i], to.width);
  require(keys.width % checked_size(head_dim) == 0 && to.width % keys.width == 0,
          "a head size that makes whole groups of whole heads", head_dim);
  checked_range(to.width / keys.width, 1, AttentionStage::kMaxGroup, "groups of query heads");
  for (const Number number : {key_format.number, value_format.number}) {
    require(number != Number::bfloat16 && bit_width(number) >= 8, "a float32, float16, float8 or int8 cache");
  }
  checked_range(table, 0, kMaxCacheGroups - 1, "block tables");
  cache_groups_.resize(std::max<size_t>(cache_groups_.size(), table + 1));
  CacheGroup& group = cache_groups_[table];
  const AttentionShape shape{
      {key_format, value_format, head_dim}, to.width / head_dim, keys.width / head_dim, table, group.block_bytes};
  const size_t head_words = layout_of(shape.head).end / sizeof(uint32_t);
  group.planes.push_back({group.block_bytes / sizeof(uint32_t), size_t(shape.num_kv_heads), head_words, head_words, 1});
  group.block_bytes = shape.head_offset(shape.num_kv_heads);
  group.reach = std::max(group.reach, visibility.causal && visibility.window ? visibility.window : kMaxSize + 1);
  if (context_) last_.rows = begin(std::make_unique<RowStage>(true));
  const auto store = [=, &keys, &values](const Step& step, int row, Part part) {
    const int position = step.rows[row].position();
    const int block_id = step.rows[row].chunk->block_tables[table][position / kBlockTokens];
    for (int head = part.begin(shape.num_kv_heads); head < part.end(shape.num_kv_heads); ++head) {
      step.runtime.kernels.store_key_value(
          shape.head, keys.floats(row) + head * head_dim, values.floats(row) + head * head_dim,
          step.caches[table].at(block_id, shape.head_offset(head)), position % kBlockTokens);
    }
  };
  append({store, keys.width, head_dim, nullptr, nullptr});
  const LastStage before = last_;
  AttentionStage& stage = *begin(std::make_unique<AttentionStage>(shape, visibility, scale, queries, to, partials_));
  if (before.before_rows && FusedAttention::suits(*before.before_rows, *before.rows, stage))
    fused_.try_emplace(before.before_rows, *before.before_rows, *before.rows, stage);
}

void Plan::experts(int x, int logits, Routing routing, Projection gate, Projection up, Projection down,
                   Activation activation, int inner_width, const Bounds& inner_bounds, const Bounds& expert_bounds,
                   int out) {
  const Buffer &from = any(x), &to = floats(out);
  const int copies = routing.top_k;
  const Buffer& inputs = shared_rows(2, copies, from.width, from.rounding);
  const std::optional<Deal> columns = deal(inner_bounds);
  const bool rounds_early =
      down.matrix->order.empty() && !down.deltas && (!columns || ColumnGather::cuts_groups_whole(*columns));
  const Buffer& inner = shared_rows(3, copies, inner_width, rounds_early ? down.rounding() : Rounding::none);
  const Buffer& own_inner = columns ? shared_rows(5, copies, columns->count(), inner.rounding) : inner;
  const Buffer& results = shared_rows(4, copies, to.width, Rounding::none);
  ExpertShares shares{deal(expert_bounds), {}};
  if (columns) shares.inner.emplace(*columns, &own_inner, inner);
  begin(std::make_unique<ExpertsStage>(
      from, floats(logits), routing,
      staged({&inputs, std::move(gate), activation, std::move(up), nullptr, &own_inner}, 0, copies),
      staged({&inner, std::move(down), {}, {}, nullptr, &results}, 0, copies), std::move(shares), to));
}

void Plan::convolve(int x, std::vector<float> weights, int out) {
  require(!in_tail_, "a convolution in the body");
  auto stage =
      std::make_unique<ConvolutionStage>(floats(x), std::move(weights), floats(out, floats(x).width), state_floats_);
  state_planes_.push_back(stage->plane());
  state_floats_ += stage->state_floats();
  begin(std::move(stage));
}

void Plan::gated_delta(int q, int k, int v, int decay_gates, int write_gates, int key_dim,
                       const std::vector<float>& log_rates, std::vector<float> gate_biases, int out) {
  require(!in_tail_ && out != q && out != k, "a recurrence in the body, apart from its inputs");
  const DeltaStage::Inputs inputs{floats(q), floats(k, floats(q).width), floats(v), floats(decay_gates),
                                  floats(write_gates, floats(decay_gates).width)};
  auto stage = std::make_unique<DeltaStage>(inputs, key_dim, log_rates, std::move(gate_biases),
                                            floats(out, floats(v).width), state_floats_);
  state_planes_.push_back(stage->plane());
  state_floats_ += stage->state_floats();
  begin(std::move(stage));
}

void Plan::gather_columns(std::optional<int> x, const Bounds& bounds, int out) {
  const MatmulStage* before = last_.products;
  ColumnGather gather({tensor_, bounds}, x ? &any(*x) : nullptr, any(out));
  last_.gather = begin(std::make_unique<ColumnGatherStage>(std::move(gather)));
  last_.before_gather = before;
}

void Plan::gather_rows(int x, int out) {
  require(context_ && !in_tail_, "context ranks to gather rows from, in the body");
  begin(std::make_unique<RowGatherStage>(context_, floats(x), floats(out, floats(x).width)));
}

void Plan::hand_over(std::shared_ptr<Exchange> exchange, int values) {
  require(!in_tail_, "a pipeline's cuts in the body");
  begin(std::make_unique<HandOverStage>(std::move(exchange), floats(values)));
}

}  // namespace headrace
