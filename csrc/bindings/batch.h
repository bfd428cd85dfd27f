// A step's data arrives as the plain classes of core/batch.py, which are read here field by field.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "executor/sampler.h"
#include "executor/stage.h"

namespace headrace {

namespace nb = nanobind;

constexpr size_t kMaxShownBytes = 200;

template <class T>
T field(nb::handle object, const char* name) {
  T value{};
  const nb::object given = object.attr(name);
  if (!nb::try_cast(given, value)) {
    refuse(name + (" of the type and range that core/batch.py gives, not " +
                   std::string(nb::str("{!a}").format(given).c_str()).substr(0, kMaxShownBytes)));
  }
  return value;
}

inline std::vector<float> floats_field(nb::handle object, const char* name) {
  const auto bytes = field<nb::bytes>(object, name);
  require(bytes.size() % sizeof(float) == 0, "rows whose bytes make whole floats", bytes.size());
  std::vector<float> values(bytes.size() / sizeof(float));
  std::copy_n(bytes.c_str(), bytes.size(), reinterpret_cast<char*>(values.data()));
  return values;
}

inline Chunk to_chunk(nb::handle chunk) {
  return {
      .token_ids = field<std::vector<int>>(chunk, "token_ids"),
      .start = field<int>(chunk, "start"),
      .block_tables = field<std::vector<std::vector<int>>>(chunk, "block_tables"),
      .prompt_length = field<int>(chunk, "prompt_length"),
      .frequencies = field<std::vector<float>>(chunk, "frequencies"),
      .coordinates = field<std::vector<int>>(chunk, "coordinates"),
      .earlier_coordinates = field<std::vector<int>>(chunk, "earlier_coordinates"),
      .embeddings = floats_field(chunk, "embeddings"),
      .inputs = floats_field(chunk, "inputs"),
      .media_rows = field<std::vector<int>>(chunk, "media_rows"),
      .media = floats_field(chunk, "media"),
      .spans = field<std::vector<std::pair<int, int>>>(chunk, "spans"),
      .pair_start = field<int>(chunk, "pair_start"),
      .state_slot = field<int>(chunk, "state_slot"),
      .state_source = field<int>(chunk, "state_source"),
      .state_snapshot = field<int>(chunk, "state_snapshot"),
      .num_drafts = field<int>(chunk, "num_drafts"),
      .adapter_slot = field<int>(chunk, "adapter_slot"),
  };
}

inline Sampling to_sampling(nb::handle sampling) {
  return {
      .temperature = field<float>(sampling, "temperature"),
      .top_k = field<int>(sampling, "top_k"),
      .top_p = field<float>(sampling, "top_p"),
      .min_p = field<float>(sampling, "min_p"),
      .repetition_penalty = field<float>(sampling, "repetition_penalty"),
      .presence_penalty = field<float>(sampling, "presence_penalty"),
      .frequency_penalty = field<float>(sampling, "frequency_penalty"),
      .logit_bias = field<std::vector<std::pair<int, float>>>(sampling, "logit_bias"),
      .seed = field<uint64_t>(sampling, "seed"),
      .sample_index = field<int>(sampling, "sample_index"),
  };
}

inline LogprobsMode to_logprobs_mode(const std::string& name) {
  if (name == "raw_logprobs") return {};
  if (name == "raw_logits") return {.is_logits = true};
  if (name == "processed_logprobs") return {.is_processed = true};
  require(name == "processed_logits", "a logprobs_mode that core/batch.py lists");
  return {.is_processed = true, .is_logits = true};
}

inline Readout to_readout(nb::handle readout) {
  const int row = field<int>(readout, "row");
  if (field<bool>(readout, "returns_row")) return {.row = row, .returns_row = true};
  const nb::object sampling = readout.attr("sampling");
  const auto mask = field<nb::bytes>(readout, "mask");
  const auto num_logprobs = field<std::optional<int>>(readout, "num_logprobs");
  return {
      .row = row,
      .num_logprobs = num_logprobs.value_or(-1),
      .logprob_token_ids = field<std::vector<int>>(readout, "logprob_token_ids"),
      .logprobs_mode = num_logprobs ? to_logprobs_mode(field<std::string>(readout, "logprobs_mode")) : LogprobsMode(),
      .target_id = field<int>(readout, "target_id"),
      .sampling = sampling.is_none() ? std::nullopt : std::optional(to_sampling(sampling)),
      .position = field<int>(readout, "position"),
      .history = field<std::vector<int>>(readout, "history"),
      .num_prompt_tokens = field<int>(readout, "num_prompt_tokens"),
      .banned_ids = field<std::vector<int>>(readout, "banned_ids"),
      .mask = {mask.c_str(), mask.c_str() + mask.size()},
  };
}

template <class Item>
std::vector<Item> converted(const nb::list& objects, Item (*convert)(nb::handle)) {
  std::vector<Item> items;
  // The tuple keeps the objects alive: reading a field can run Python, which may change the list.
  for (const nb::handle object : nb::tuple(objects)) items.push_back(convert(object));
  return items;
}

}  // namespace headrace
