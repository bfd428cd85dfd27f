#include "kernels/digests.h"

#include <algorithm>
#include <cmath>

#include "weights/records.h"

namespace headrace {
namespace {

using Vector = std::vector<float>;
using Bytes = std::vector<uint8_t>;

// Seven panels need tiles of four, two and one.
constexpr int kNumPanels = 7;

struct Trial {
  const Kernels& kernels;
  std::vector<std::string> digests = {};
  uint64_t random_state = 1;

  uint32_t random_bits() {
    random_state = random_state * 6364136223846793005 + 1442695040888963407;
    return random_state >> 32;
  }

  // Mostly within `size`, with a few outliers and zeros.
  Vector random_floats(size_t count, float size = 1) {
    Vector values(count);
    for (float& value : values) {
      const uint32_t bits = random_bits();
      value = float(int32_t(bits)) * 0x1p-31f * size * (bits % 97 == 0 ? 30 : bits % 89 != 0);
    }
    return values;
  }

  void report(const std::string& name, const void* data, size_t num_bytes) {
    uint64_t hash = 0xcbf29ce484222325;
    for (size_t i = 0; i < num_bytes; ++i) hash = (hash ^ static_cast<const uint8_t*>(data)[i]) * 0x100000001b3;
    digests.push_back(name + " " + std::to_string(hash));
  }
  // Processors differ in a NaN's sign and payload, which reach no result.
  void report(const std::string& name, Vector values) {
    for (float& value : values) value = std::isnan(value) ? NAN : value;
    report(name, values.data(), values.size() * sizeof(float));
  }

  Bytes random_matrix(Format format, int depth) {
    Bytes matrix(kNumPanels * panel_bytes(format, depth));
    if (format.coding != Coding::none) {
      // Any bytes are codes. Without the second highest bit of each, every scale is finite.
      for (uint8_t& byte : matrix) byte = random_bits() & 0xbf;
      return matrix;
    }
    for (int index = 0; index < kNumPanels; ++index) {
      uint8_t* panel = &matrix[index * panel_bytes(format, depth)];
      if (format.rotated) {
        kernels.pack_panel(random_floats(kLanes * depth).data(), Number::float32, kLanes, depth, format, panel);
        continue;
      }
      // Without the second highest bit of each byte, every float is finite and below 2.
      Bytes rows(kLanes * std::max<size_t>(record_bytes(format, depth), depth * sizeof(float)));
      const size_t header = planes_of(format, depth).end, stride = record_bytes(format, depth);
      for (size_t i = 0; i < rows.size(); ++i) {
        const uint8_t level = index == 0 ? 0 : index == 1 ? 0xff : random_bits();
        rows[i] = is_integer(format.values) && i % stride >= header ? level : (random_bits() & 0x8f) | 0x30;
      }
      if (is_scaled(format.values)) {
        pack_records(rows.data(), kLanes, format, depth, panel);
      } else {
        kernels.pack_panel(rows.data(), format.values, kLanes, depth, format, panel);
      }
    }
    return matrix;
  }

  void run_products(Format format, const std::string& name, int depth, std::initializer_list<int> row_counts) {
    const Bytes matrix = random_matrix(format, depth);
    const Panels panels{matrix.data(), format, kNumPanels, depth};
    constexpr int kWidth = kNumPanels * kLanes;
    const int num_groups = ceil_div(depth, kGroupSize);
    Vector scratch(num_groups * kGroupSize * kLanes), row(depth);
    kernels.read_row(panels, 37, row.data());
    report(name + " read_row", row);
    for (const int num_rows : row_counts) {
      Vector x = random_floats(num_rows * depth), out(num_rows * kWidth);
      std::fill_n(x.begin(), 2 * kGroupSize, -3.0f);  // the largest sums
      // Integers are widened in the same way for any number of rows.
      if (!is_integer(format.values) || num_rows < 8) {
        kernels.multiply_floats(panels, x.data(), depth, num_rows, out.data(), kWidth, scratch.data());
        report(name + " multiply_floats", out);
      }
      if (!is_integer(format.values)) continue;
      std::vector<ActivationGroup> groups(num_rows * num_groups);
      for (int i = 0; i < num_rows; ++i) {
        kernels.quantize(&x[i * depth], depth, format.rotated ? Rounding::rotated : Rounding::plain,
                         &groups[i * num_groups]);
      }
      report(name + " quantize", groups.data(), groups.size() * sizeof(ActivationGroup));
      kernels.multiply_groups(panels, groups.data(), num_rows, out.data(), kWidth, scratch.data());
      report(name + " multiply_groups", out);
    }
    if (format.coding != Coding::none) return;
    Bytes screen(panel_bytes({kScreenNumber}, depth));
    const PanelLengths lengths =
        kernels.screen_panel({&matrix[2 * matrix.size() / kNumPanels], format, 1, depth}, screen.data());
    report(name + " screen_panel", screen.data(), screen.size());
    kernels.add_margins(row.data(), &lengths, 1, 0.3f, 0.01f);
    report(name + " add_margins", row);
  }

  void run_coded(Format format, Coding coding) {
    Codebook codebook{};
    const int level_mask = (1 << bit_width(format.values)) - 1, entry_mask = coding < Coding::iq3_xxs ? 0xffff : 0x7777;
    for (int i = 0; i < 16; ++i) {
      const int level = (random_bits() & level_mask) | 1;
      for (int copy = 0; copy < 4; ++copy)
        codebook.levels[16 * copy + i] = is_grid(coding) && i < 8 ? level % 64 : level;
    }
    for (uint16_t& entry : codebook.entries) entry = random_bits() & entry_mask;
    format.coding = coding;
    format.codebook = &codebook;
    run_products(format, "coding " + std::to_string(int(coding)), 2 * kBlockSize, {1, 2, 5, 19});
  }

  void run_rows() {
    constexpr int n = 203;
    const Vector a = random_floats(n, 8), b = random_floats(n), c = random_floats(n);
    Vector out(n);
    for (const bool centered : {false, true}) {
      kernels.norm(a.data(), n, b.data(), centered ? c.data() : nullptr, 1e-5f, centered, out.data());
      report("norm", out);
    }
    Vector unusual = a;
    std::ranges::copy(Vector{NAN, INFINITY, -INFINITY, -0.0f, 1e-40f, 1e30f}, unusual.begin());
    for (int kind = 0; kind <= int(Activation::signed_sqrt); ++kind) {
      kernels.activate(Activation(kind), unusual.data(), n, out.data());
      report("activate", out);
    }
    kernels.add(a.data(), b.data(), n, out.data());
    kernels.mul(out.data(), c.data(), n, out.data());
    kernels.scale(out.data(), 0.3f, n, out.data());
    kernels.rotate_pairs(out.data(), b.data(), c.data(), n / 2, out.data());
    report("add, mul, scale, rotate_pairs", out);
    kernels.soft_cap(unusual.data(), 3, n, out.data());
    report("soft_cap", out);
    kernels.clamped_gate(a.data(), out.data(), {2, 1.7f}, n, out.data());
    report("clamped_gate", out);

    const float total = kernels.exponentiate(a.data(), n, kernels.maximum(a.data(), n), 7, out.data());
    report("exponentiate", out);
    report("searches",
           {total, kernels.sum(a.data(), n), kernels.maximum(unusual.data(), n), kernels.sum_above(a.data(), n, 1),
            float(kernels.count_above(a.data(), n, 2)), float(kernels.find_above(a.data(), 5, n, 7.5f)),
            float(kernels.find_contender(a.data(), 3, n, 0, 60, {1, 2}))});

    const float* taps[] = {a.data(), b.data(), c.data()};
    kernels.convolve(taps, a.data(), 50, 3, 50, out.data());
    report("convolve", out);
    Vector state = random_floats(18 * 96);
    const DeltaToken tokens[] = {{a.data(), b.data(), c.data(), &out[0], 0.9f, 0.4f},
                                 {b.data(), c.data(), a.data(), &out[100], 0.5f, 0.7f}};
    for (const bool corrects : {true, false}) {
      kernels.recurrence({state.data(), 18, 88, corrects, 0.6f}, tokens, 2);
      report("recurrence", out);
    }
  }

  void run_attention(CacheFormat format, int num_tokens, int group) {
    constexpr int kHeadDim = 104;
    const HeadShape head{format, format, kHeadDim};
    const int num_queries = num_tokens * group;
    const Vector queries = random_floats(num_queries * kHeadDim, 0.3f);
    Bytes cache(kSpanBlocks * layout_of(head).end);
    Span span{head, queries.data(), num_tokens, group, {3, 1, 100, 1}, {}, {}};
    for (int token = 0; token < kSpanTokens; ++token) {
      uint8_t* block = &cache[token / kBlockTokens * layout_of(head).end];
      const Vector both = random_floats(2 * kHeadDim);
      kernels.store_key_value(head, both.data(), &both[kHeadDim], block, token % kBlockTokens);
      span.blocks[token / kBlockTokens] = block;
    }
    report("store_key_value", cache.data(), cache.size());
    Vector total(partial_floats(num_queries, kHeadDim)), next = total,
                                                         scratch(span_scratch_floats(num_queries, kHeadDim));
    kernels.attend_span(span, total.data(), scratch.data());
    span.keys = {0, 0, kSpanTokens, 0};
    std::vector<uint16_t> masks(num_tokens * kSpanBlocks);
    for (uint16_t& mask : masks) mask = random_bits();
    span.masks = masks.data();
    span.cap = 2;
    kernels.attend_span(span, next.data(), scratch.data());
    kernels.merge_partials(total.data(), next.data(), num_queries, kHeadDim);
    Vector out(num_queries * kHeadDim);
    for (int i = 0; i < num_queries; ++i)
      kernels.finish_query(total.data(), num_queries, kHeadDim, i, i % 2 ? &queries[i] : nullptr, &out[i * kHeadDim]);
    report("attention", out);
  }
};

using enum Number;

void run_briefly(Trial& trial) {
  for (const Format format : {Format{float16}, {int4}, {int8}, {int5, int8, 32, Offsets::minima}, {int6, int8, 16}}) {
    trial.run_products(format, "format", 100, {1, 19});
  }
  for (const int num_tokens : {1, 2}) trial.run_attention({float16}, num_tokens, 3);
}

void run_thoroughly(Trial& trial) {
  std::vector<Format> formats = {{float32}, {float16}, {bfloat16}, {float8, float32, 128}};
  for (const Number values : {int4, int8}) formats.push_back({.values = values, .rotated = true});
  for (const Number values : {int4, int5, int6, int8}) {
    formats.insert(formats.end(), {{values},
                                   {values, int8, 16},
                                   {values, int8, 32, Offsets::minima},
                                   {values, bfloat16, 16, Offsets::zero_points},
                                   {values, float32, 128, Offsets::zero_points}});
  }
  for (size_t i = 0; i < formats.size(); ++i) {
    trial.run_products(formats[i], "format " + std::to_string(i), 300, {1, 2, 3, 4, 5, 7, 8, 13, 75});
  }
  trial.run_coded({int4, int8, 16, Offsets::minima}, Coding::two_bits);
  trial.run_coded({int4, int8, 16}, Coding::three_bits);
  for (const Format format : {Format{int8}, {int8, int8}, {int5, bfloat16}}) trial.run_coded(format, Coding::table);
  for (const Coding coding : {Coding::iq2_xs, Coding::iq2_s}) trial.run_coded({int8, int8, 16}, coding);
  for (const Coding coding : {Coding::iq2_xxs, Coding::iq3_xxs, Coding::iq3_s}) trial.run_coded({int8, int8}, coding);
  // Deeper than the stretch that a matrix unit unpacks at once.
  for (const Format format : {Format{int4}, {int6, int8, 16}}) trial.run_products(format, "deep", 1100, {17});
  for (const CacheFormat format : {CacheFormat{float32}, {float16}, {int8}, {float8}, {float8, 0.01f}}) {
    for (const int group : {1, 3, 7, 9}) trial.run_attention(format, 1, group);
    trial.run_attention(format, 5, 3);
  }
}

}  // namespace

std::vector<std::string> digest_kernels(const Kernels& kernels, bool thorough) {
  Trial trial{kernels};
  thorough ? run_thoroughly(trial) : run_briefly(trial);
  trial.run_rows();
  return trial.digests;
}

}  // namespace headrace
