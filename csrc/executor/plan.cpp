// A plan's buffers, products and exchanges. Its other ops are in plan_rows.cpp and plan_caches.cpp.
#include "executor/plan.h"

#include <algorithm>
#include <utility>

namespace headrace {

int Plan::buffer(int width, Rounding rounding) {
  buffers_.emplace_back(in_tail_ ? max_tail_rows() : max_rows_, width, rounding);
  return static_cast<int>(buffers_.size()) - 1;
}

void Plan::end_prelude() {
  require(!in_tail_ && !is_finished_ && prelude_.empty(), "one prelude, before the body");
  prelude_ = std::exchange(body_, {});
  last_ = {};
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

RowStage& Plan::row_stage() {
  if (!last_.rows) {
    MatmulStage* before = last_.products;
    last_.rows = begin(std::make_unique<RowStage>());
    last_.before_rows = before;
  }
  return *last_.rows;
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

void Plan::experts(int x, int logits, Routing routing, Projection gate, Projection up, Projection down,
                   Activation activation, std::optional<Clamp> clamp, int inner_width, const Bounds& inner_bounds,
                   const Bounds& expert_bounds, int out) {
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
      from, floats(logits), std::move(routing),
      staged({&inputs, std::move(gate), activation, std::move(up), nullptr, &own_inner, clamp}, 0, copies),
      staged({&inner, std::move(down), {}, {}, nullptr, &results}, 0, copies), std::move(shares), to));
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
