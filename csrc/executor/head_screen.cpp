#include "executor/head_screen.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace headrace {

constexpr int kMinOutputs = 256;
constexpr int kTaskPanels = 8;
// Beyond this many rows the multiplies set the pace, and the copy pays only if its own are quicker than the head's. On
// Zen 5, where they are not, it makes an 8-bit head 13% quicker for 4 rows and 43% slower for 16.
constexpr int kMaxMemoryBoundRows = 6;
constexpr float kMaxLogit = 1e30f;    // far from overflow
constexpr float kMinLength = 1e-10f;  // of an input, below which underflow could outgrow the margins

// As if the vocabulary were [first, first + count), where `first` begins a byte of the mask.
static Readout narrowed(Readout readout, int first, int count) {
  const auto is_outside = [&](int token) { return token < first || token >= first + count; };
  const auto prompt =
      std::span(readout.history).first(std::min<size_t>(readout.history.size(), readout.num_prompt_tokens));
  readout.num_prompt_tokens -= static_cast<int>(std::ranges::count_if(prompt, is_outside));
  for (std::vector<int>* tokens : {&readout.history, &readout.banned_ids}) {
    std::erase_if(*tokens, is_outside);
    for (int& token : *tokens) token -= first;
  }
  std::erase_if(readout.sampling->logit_bias, [&](const auto& bias) { return is_outside(bias.first); });
  for (auto& bias : readout.sampling->logit_bias) bias.first -= first;
  if (!readout.mask.empty()) readout.mask.erase(readout.mask.begin(), readout.mask.begin() + first / 8);
  return readout;
}

static Product after_staging(Product product) {
  if (product.main.staged) product.x = std::exchange(product.main.staged, nullptr);
  return product;
}

bool HeadScreen::suits(const Product& head, int first_token) {
  const Format format = head.main.matrix->format;
  return first_token % 8 == 0 && !head.activation && !head.up && !head.residual && head.main.bias.empty() &&
         head.main.matrix->order.empty() && !head.out->grouped && head.out->width >= kMinOutputs &&
         stored_bits(format) >= 8 && format.offsets == Offsets::none && format.span >= kGroupSize &&
         is_integer(format.values) == (head.main.rounding() != Rounding::none);
}

HeadScreen::HeadScreen(const Product& head, int first_token, int max_rows)
    : input_(*head.x),
      head_(after_staging(head)),
      first_token_(first_token),
      rounded_(max_rows, head.x->width, Rounding::plain),
      contenders_(max_rows) {}

void HeadScreen::build(Runtime& runtime) {
  const Matrix& head = *head_.main.matrix;
  const auto arena = std::make_shared<Arena>(Matrix::packed_bytes({kScreenNumber}, head.num_outputs, head.num_inputs));
  const auto copy =
      std::make_shared<Matrix>(arena, Format{kScreenNumber}, head.num_outputs, head.num_inputs, std::vector<int>());
  lengths_.resize(head.num_panels());
  runtime.pool.run(head.num_panels(), [&](int panel, int) {
    uint8_t* to = &copy->bytes()[panel * panel_bytes(copy->format, head.num_inputs)];
    lengths_[panel] = runtime.kernels.screen_panel(head.panels(panel, 1), to);
  });
  if (std::ranges::any_of(lengths_, [](PanelLengths one) { return !std::isfinite(one.weight + one.error); })) return;
  if (head_.x->grouped && multiplies_bytes_at_full_rate(runtime.kernels)) max_paying_rows_ = kMaxMemoryBoundRows;
  for (const PanelLengths one : lengths_) longest_ = std::max(longest_, one.weight + one.error);
  screen_ = {head_.x->grouped ? head_.x : &rounded_, {copy, {}, true, {}}, {}, {}, nullptr, head_.out};
}

// With w the head's row, s the copy's, x the head's input and r the rounded one:
//   |w.x - s.r| <= |w - s| |r| + |w| |x - r|,
// and each of the two float32 sums is off by at most its length * 2^-24 * the sum of its terms' magnitudes.
HeadScreen::Reach HeadScreen::reach_of(int row) const {
  const int width = head_.x->width;
  double rounded = 0, difference = 0;
  for (int i = 0; i < round_up(width, kGroupSize); ++i) {
    const ActivationGroup& group = screen_->x->groups(row)[i / kGroupSize];
    const double value = double(group.scale) * group.values[i % kGroupSize];
    const double missed = head_.x->grouped || i >= width ? 0 : head_.x->floats(row)[i] - value;
    rounded += value * value;
    difference += missed * missed;
  }
  const double slack = (width + 64) * 0x1p-22, r = std::sqrt(rounded), d = std::sqrt(difference);
  return {float(r * (1 + 2 * slack)), float(d * (1 + 2 * slack) + r * slack)};
}

void HeadScreen::rescore(Runtime& runtime, int row, int panel, int thread) const {
  const Panels panels = head_.main.matrix->panels(panel, 1);
  float* out = head_.out->floats(row) + panel * kLanes;
  float* scratch = runtime.scratch(thread, size_t(round_up(panels.num_inputs, kGroupSize)) * kLanes);
  if (head_.x->grouped) return runtime.kernels.multiply_groups(panels, head_.x->groups(row), 1, out, 0, scratch);
  runtime.kernels.multiply_floats(panels, head_.x->floats(row), 0, 1, out, 0, scratch);
}

// Penalties, biases and bans keep each token's values in order, so an upper bound stays one.
void HeadScreen::find_contenders(Runtime& runtime, const Readout& readout, int row, int thread) {
  const Kernels& kernels = runtime.kernels;
  const int n = head_.out->width, num_panels = head_.num_panels();
  float* logits = head_.out->floats(row);
  std::vector<int>& contenders = contenders_[row];
  contenders.clear();
  const int guess = read_logits(kernels, logits, n, readout, runtime.scratch(thread, n)).token_id;
  const Reach reach = reach_of(row);
  kernels.add_margins(logits, lengths_.data(), num_panels, reach.error, reach.weight);
  float bar = -INFINITY;
  if (guess >= 0 && reach.error > kMinLength && (reach.error + reach.weight) * longest_ < kMaxLogit) {
    rescore(runtime, row, guess / kLanes, thread);
    const float* bounds = adjusted(readout, logits, n, runtime.scratch(thread, n));
    bar = std::nextafter(bounds[guess], -INFINITY);
    for (int i = 0; (i = kernels.find_above(bounds, i, n, bar)) < n; i = round_up(i + 1, kLanes))
      contenders.push_back(i / kLanes);
  }
  if (std::isfinite(bar)) return;
  contenders.clear();
  for (int panel = 0; panel < num_panels; ++panel) contenders.push_back(panel);
}

bool HeadScreen::run(Runtime& runtime, std::span<const Readout> readouts, std::span<const int> slots) {
  const auto is_greedy = [](const Readout& one) {
    return one.sampling && one.sampling->temperature == 0 && one.num_logprobs < 0;
  };
  const auto changes_head = [&](int slot) { return head_.main.deltas && head_.main.deltas->at(slot); };
  if (!std::ranges::all_of(readouts, is_greedy) || std::ranges::any_of(slots, changes_head)) return false;
  // The copy is made for the second step, so that the first token does not wait for it.
  if (++num_calls_ == 2) {
    try {
      build(runtime);
    } catch (const std::bad_alloc&) {  // the whole head still serves
    }
  }
  const Matrix& head = *head_.main.matrix;
  const int num_rows = static_cast<int>(readouts.size()), num_panels = head_.num_panels();
  if (num_rows > max_paying_rows_) return false;
  // A panel that is multiplied for one row at a time costs up to three times what it does in the whole head.
  if (!screen_ ||
      float(screen_->main.matrix->bytes().size()) / head.bytes().size() + std::min(num_rows, 3) * share_ > 0.9f) {
    share_ *= 0.995f;
    return false;
  }
  const Buffer& rounded = *screen_->x;
  for (int row = 0; row < num_rows && !input_.grouped; ++row) {
    runtime.kernels.quantize(input_.floats(row), rounded.width, rounded.rounding, rounded.groups(row));
  }
  tasks_.clear();
  tasks_.add(*screen_, {0, num_rows});
  tasks_.cut(runtime.pool.num_threads());
  tasks_.run(runtime);
  runtime.pool.run(num_rows, [&](int row, int thread) {
    find_contenders(runtime, narrowed(readouts[row], first_token_, head_.out->width), row, thread);
  });

  std::vector<std::pair<int, int>> panels;  // and rows: those that need the same panel then meet it in the cache
  for (int row = 0; row < num_rows; ++row) {
    for (const int panel : contenders_[row]) panels.emplace_back(panel, row);
  }
  std::ranges::sort(panels);
  const int count = static_cast<int>(panels.size());
  runtime.pool.run(ceil_div(count, kTaskPanels), [&](int task, int thread) {
    for (int i = task * kTaskPanels; i < std::min(count, (task + 1) * kTaskPanels); ++i) {
      rescore(runtime, panels[i].second, panels[i].first, thread);
    }
  });
  share_ += (float(count) / num_panels / num_rows - share_) / 16;
  work_ = tasks_.work();
  work_.add(head.panels(0, count), 1, head_.x->grouped);
  return true;
}

}  // namespace headrace
