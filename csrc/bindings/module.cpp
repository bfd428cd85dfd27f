// The Python module. backends/cpu/_native.pyi declares its types.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "executor/executor.h"
#include "weights/records.h"

namespace nb = nanobind;

namespace headrace {
namespace {

using Bytes = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Vector = std::optional<nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

std::vector<float> copy_of(const Vector& vector) {
  return vector ? std::vector<float>(vector->data(), vector->data() + vector->size()) : std::vector<float>();
}

// The step's data arrives as the plain classes of core/batch.py, read here field by field.
template <class T>
T field(nb::handle object, const char* name) {
  T value{};
  if (!nb::try_cast(object.attr(name), value)) {
    throw std::invalid_argument(std::string("the CPU back end cannot take this value of ") + name);
  }
  return value;
}

Chunk to_chunk(nb::handle chunk) {
  const auto bytes = nb::cast<nb::bytes>(chunk.attr("embeddings"));
  std::vector<float> embeddings(bytes.size() / sizeof(float));
  std::copy_n(bytes.c_str(), embeddings.size() * sizeof(float), reinterpret_cast<char*>(embeddings.data()));
  return {
      .token_ids = field<std::vector<int>>(chunk, "token_ids"),
      .start = field<int>(chunk, "start"),
      .block_ids = field<std::vector<int>>(chunk, "block_ids"),
      .prompt_length = field<int>(chunk, "prompt_length"),
      .frequencies = field<std::vector<float>>(chunk, "frequencies"),
      .coordinates = field<std::vector<int>>(chunk, "coordinates"),
      .embeddings = std::move(embeddings),
      .state_slot = field<int>(chunk, "state_slot"),
      .state_source = field<int>(chunk, "state_source"),
      .state_snapshot = field<int>(chunk, "state_snapshot"),
      .num_drafts = field<int>(chunk, "num_drafts"),
      .adapter_slot = field<int>(chunk, "adapter_slot"),
  };
}

Sampling to_sampling(nb::handle sampling) {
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

Readout to_readout(nb::handle readout) {
  const nb::object sampling = readout.attr("sampling");
  const auto mask = nb::cast<nb::bytes>(readout.attr("mask"));
  return {
      .row = field<int>(readout, "row"),
      .num_logprobs = field<std::optional<int>>(readout, "num_logprobs").value_or(-1),
      .target_id = field<int>(readout, "target_id"),
      .sampling = sampling.is_none() ? std::nullopt : std::optional(to_sampling(sampling)),
      .position = field<int>(readout, "position"),
      .history = field<std::vector<int>>(readout, "history"),
      .num_prompt_tokens = field<int>(readout, "num_prompt_tokens"),
      .banned_ids = field<std::vector<int>>(readout, "banned_ids"),
      .mask = {mask.c_str(), mask.c_str() + mask.size()},
  };
}

std::pair<int, int> forward(Executor& executor, const nb::list& chunk_objects) {
  std::vector<Chunk> chunks;
  for (const nb::handle chunk : chunk_objects) chunks.push_back(to_chunk(chunk));
  const nb::gil_scoped_release unlocked;
  return executor.forward(chunks);
}

nb::list sample(Executor& executor, const nb::list& readout_objects) {
  std::vector<Readout> readouts;
  for (const nb::handle readout : readout_objects) readouts.push_back(to_readout(readout));
  const std::vector<Sample> samples = [&] {
    const nb::gil_scoped_release unlocked;
    return executor.sample(readouts);
  }();
  nb::list tuples;
  for (const Sample& one : samples) tuples.append(nb::make_tuple(one.token_id, one.logprob, one.rank, one.top));
  return tuples;
}

nb::object read_rows(Executor& executor, const std::vector<int>& rows) {
  std::vector<float> values = [&] {
    const nb::gil_scoped_release unlocked;
    return executor.read(rows);
  }();
  const size_t width = executor.output_width();
  return nb::ndarray<nb::numpy, float>(values.data(), {values.size() / width, width}).cast();
}

nb::object blocks_to_records(const std::string& block_type, int num_inputs, const Bytes& rows) {
  const BlockType* type = find_block_type(block_type);
  require(type && checked_size(num_inputs) % type->num_values == 0, "whole blocks of a known type");
  const size_t row_bytes = size_t(num_inputs / type->num_values) * type->num_bytes;
  const size_t num_rows = rows.size() / row_bytes, stride = record_bytes(type->format, num_inputs);
  std::vector<uint8_t> records(num_rows * stride);
  for (size_t row = 0; row < num_rows; ++row)
    type->to_record(rows.data() + row * row_bytes, num_inputs, &records[row * stride]);
  return nb::ndarray<nb::numpy, uint8_t>(records.data(), {num_rows, stride}).cast();
}

void bind_formats(nb::module_& module) {
  nb::enum_<Number>(module, "Number")
      .value("float32", Number::float32)
      .value("float16", Number::float16)
      .value("bfloat16", Number::bfloat16)
      .value("float8", Number::float8)
      .value("int8", Number::int8)
      .value("int6", Number::int6)
      .value("int5", Number::int5)
      .value("int4", Number::int4);
  nb::enum_<Offsets>(module, "Offsets")
      .value("none", Offsets::none)
      .value("zero_points", Offsets::zero_points)
      .value("minima", Offsets::minima);
  nb::enum_<Rounding>(module, "Rounding")
      .value("none", Rounding::none)
      .value("plain", Rounding::plain)
      .value("rotated", Rounding::rotated);
  nb::class_<Format>(module, "Format").def(nb::init<Number, Number, int, Offsets, bool>());
  nb::class_<CacheFormat>(module, "CacheFormat").def(nb::init<Number, float>());
}

void bind_weights(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Arena>(module, "Arena").def(nb::init<size_t>());
  nb::class_<Matrix>(module, "Matrix")
      .def(nb::init<std::shared_ptr<Arena>, Format, int, int, std::vector<int>>())
      .def_static("packed_bytes", &Matrix::packed_bytes)
      .def_static("fill_from_files", &Matrix::fill_from_files, Unlocked())
      .def(
          "fill_floats",
          [](Matrix& matrix, Runtime& runtime, int first_row, Number source, const Bytes& rows) {
            return matrix.fill_floats(runtime, first_row, source, {rows.data(), rows.size()});
          },
          Unlocked())
      .def(
          "fill_records",
          [](Matrix& matrix, Runtime& runtime, int first_row, const Bytes& rows) {
            return matrix.fill_records(runtime, first_row, {rows.data(), rows.size()});
          },
          Unlocked())
      .def(
          "fill_blocks",
          [](Matrix& matrix, Runtime& runtime, int first_row, const std::string& block_type, const Bytes& rows) {
            return matrix.fill_blocks(runtime, first_row, block_type, {rows.data(), rows.size()});
          },
          Unlocked())
      .def(
          "bytes",
          [](const Matrix& matrix) {
            return nb::ndarray<nb::numpy, uint8_t>(matrix.bytes().data(), {matrix.bytes().size()});
          },
          nb::rv_policy::reference_internal);
  nb::class_<FileRun>(module, "FileRun")
      .def("__init__", [](FileRun* self, std::shared_ptr<Matrix> matrix, int first_row, int num_rows,
                          std::string block_type, const nb::bytes& path, int64_t offset) {
        new (self)
            FileRun{std::move(matrix), first_row, num_rows, std::move(block_type), {path.c_str(), path.size()}, offset};
      });
  using Part = std::shared_ptr<Matrix>;
  nb::class_<Delta>(module, "Delta")
      .def(
          "__init__",
          [](Delta* self, Part replacement, const Vector& bias, Part down, Part up) {
            new (self) Delta{std::move(replacement), copy_of(bias), std::move(down), std::move(up)};
          },
          "replacement"_a.none(), "bias"_a.none(), "down"_a.none(), "up"_a.none());
  nb::class_<Deltas>(module, "Deltas")
      .def(nb::init<int, int, int, int, bool>())
      .def("set", &Deltas::set, "runtime"_a, "slot"_a, "delta"_a.none());
  nb::class_<Projection>(module, "Projection")
      .def(
          "__init__",
          [](Projection* self, std::shared_ptr<Matrix> matrix, const Vector& bias, bool rounds_input,
             std::shared_ptr<Deltas> deltas) {
            new (self) Projection{std::move(matrix), copy_of(bias), rounds_input, std::move(deltas)};
          },
          "matrix"_a, "bias"_a.none(), "rounds_input"_a, "deltas"_a.none());
}

void bind_exchanges(nb::module_& module) {
  using Slot = nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>;
  nb::class_<Exchange>(module, "Exchange");
  nb::class_<SharedExchange, Exchange>(module, "SharedExchange").def(nb::init<int, int, int>());
  nb::class_<CarriedExchange, Exchange>(module, "CarriedExchange")
      .def("__init__", [](CarriedExchange* self, int size, int index, nb::callable carry) {
        new (self) CarriedExchange(size, index, [carry](const std::vector<std::span<uint8_t>>& slots) {
          const nb::gil_scoped_acquire locked;
          nb::list views;
          for (const std::span<uint8_t> slot : slots)
            views.append(Slot(slot.data(), {slot.size()}).cast(nb::rv_policy::reference));
          carry(views);
        });
      });
}

void bind_plan(nb::module_& module) {
  using namespace nb::literals;
  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("relu", Activation::relu)
      .value("sigmoid", Activation::sigmoid);
  nb::class_<Rotation>(module, "Rotation").def(nb::init<std::vector<float>, std::vector<int>, float, int, int, int>());
  nb::class_<Visibility>(module, "Visibility").def(nb::init<bool, int, int>());
  nb::class_<Routing>(module, "Routing").def(nb::init<int, bool>());
  nb::class_<Plan>(module, "Plan")
      .def(nb::init<int, std::shared_ptr<Exchange>, std::shared_ptr<Exchange>>(), "max_rows"_a, "tensor"_a.none(),
           "context"_a.none())
      .def("buffer", &Plan::buffer)
      .def("begin_tail", &Plan::begin_tail)
      .def("name", &Plan::name)
      .def("finish", &Plan::finish, "output"_a.none())
      .def("embed", &Plan::embed, "table"_a, "deltas"_a.none(), "token_bounds"_a, "out"_a)
      .def("input", &Plan::input)
      .def(
          "norm",
          [](Plan& plan, int x, const Vector& weight, const Vector& bias, float eps, bool centered, int out) {
            plan.norm(x, copy_of(weight), copy_of(bias), eps, centered, out);
          },
          "x"_a, "weight"_a, "bias"_a.none(), "eps"_a, "centered"_a, "out"_a)
      .def("activate", &Plan::activate)
      .def("add", &Plan::add)
      .def("mul", &Plan::mul)
      .def("quantize", &Plan::quantize)
      .def("take_rows", &Plan::take_rows)
      .def("angles", &Plan::angles)
      .def("length_scale", &Plan::length_scale)
      .def("experts", &Plan::experts)
      .def("convolve", &Plan::convolve)
      .def("gated_delta", &Plan::gated_delta)
      .def("rope", &Plan::rope)
      .def("linear", &Plan::linear, "x"_a, "main"_a, "activation"_a.none(), "up"_a.none(), "residual"_a.none(), "out"_a)
      .def("gather_columns", &Plan::gather_columns, "x"_a.none(), "bounds"_a, "out"_a)
      .def("gather_rows", &Plan::gather_rows)
      .def("hand_over", &Plan::hand_over)
      .def("attention", &Plan::attention);
}

}  // namespace
}  // namespace headrace

NB_MODULE(_native, module) {
  using namespace headrace;
  // An engine that is still open when the interpreter exits is not a leak.
  nb::set_leak_warnings(false);
  module.def("blocks_to_records", &blocks_to_records);
  module.def("supported_isas", &supported_isas);
  nb::class_<Runtime>(module, "Runtime")
      .def(nb::init<const std::string&, int>())
      .def("measure_peaks", &measure_peaks, Unlocked());
  nb::class_<Work>(module, "Work")
      .def_ro("seconds", &Work::seconds)
      .def_ro("bytes", &Work::bytes)
      .def_ro("products", &Work::products);
  bind_formats(module);
  bind_weights(module);
  bind_exchanges(module);
  bind_plan(module);
  nb::class_<Executor>(module, "Executor")
      .def(nb::init<std::shared_ptr<Runtime>, std::shared_ptr<Plan>, int, int, bool>())
      .def("take_profile", &Executor::take_profile)
      .def("forward", &forward)
      .def("sample", &sample)
      .def("read", &read_rows);
}
