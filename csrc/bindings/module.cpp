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

#include <cstring>

#include "bindings/batch.h"
#include "executor/executor.h"
#include "kernels/digests.h"
#include "weights/records.h"

namespace headrace {
namespace {

using Bytes = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Vector = std::optional<nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

// By bytes, since an array need not be aligned.
std::vector<float> copy_of(const Vector& vector) {
  std::vector<float> copy(vector ? vector->size() : 0);
  if (!copy.empty()) std::memcpy(copy.data(), vector->data(), vector->nbytes());
  return copy;
}

// What keeps `memory` alive for as long as an array views it.
template <class Memory>
nb::capsule owner_of(Memory memory) {
  return nb::capsule(new Memory(std::move(memory)), [](void* held) noexcept { delete static_cast<Memory*>(held); });
}

template <class T>
nb::object to_array(std::vector<T> values, size_t width) {
  values.reserve(1);  // NumPy takes no null pointer
  T* data = values.data();
  const size_t num_rows = values.size() / width;
  return nb::ndarray<nb::numpy, T>(data, {num_rows, width}, owner_of(std::move(values))).cast();
}

std::pair<int, int> forward(Executor& executor, const nb::list& chunk_objects) {
  std::vector<Chunk> chunks = converted(chunk_objects, to_chunk);
  const nb::gil_scoped_release unlocked;
  return executor.forward(std::move(chunks));
}

void begin_step(Executor& executor, const nb::list& chunk_objects, bool is_prelude) {
  std::vector<Chunk> chunks = converted(chunk_objects, to_chunk);
  const nb::gil_scoped_release unlocked;
  executor.begin(std::move(chunks), is_prelude);
}

nb::object to_tuple(const Sample& sample) {
  return nb::make_tuple(sample.token_id, sample.logprob, sample.rank, sample.top, sample.listed);
}

nb::tuple read_out(Executor& executor, const nb::list& readout_objects) {
  const std::vector<Readout> readouts = converted(readout_objects, to_readout);
  Answers answers = [&] {
    const nb::gil_scoped_release unlocked;
    return executor.read_out(readouts);
  }();
  nb::list samples;
  for (const std::optional<Sample>& sample : answers.samples) samples.append(sample ? to_tuple(*sample) : nb::none());
  return nb::make_tuple(samples, to_array(std::move(answers.rows), executor.output_width()));
}

nb::object body_rows(Executor& executor, int buffer) {
  auto [values, width] = [&] {
    const nb::gil_scoped_release unlocked;
    return executor.body_rows(buffer);
  }();
  return to_array(std::move(values), width);
}

nb::object sample_edited(const std::string& isa, const Vector& given_logits, const Vector& given_edited,
                         nb::handle readout_object) {
  const std::vector<float> logits = copy_of(given_logits), edited = copy_of(given_edited);
  require(edited.size() == logits.size() && logits.size() <= kMaxSize, "an edited logit for each token", edited.size());
  const int vocab_size = checked_size(static_cast<int>(logits.size()));
  const Readout readout = to_readout(readout_object);
  check_readout(readout, vocab_size);
  Runtime runtime(isa, 1);
  const Runtime::Entry entry(runtime);
  std::vector<float> scratch(vocab_size);
  return to_tuple(read_logits(runtime.kernels, logits.data(), vocab_size, readout, scratch.data(), edited.data()));
}

nb::object blocks_to_records(const std::string& block_type, int num_inputs, const Bytes& rows) {
  const BlockType& type = block_type_named(block_type, num_inputs);
  const size_t row_bytes = type.row_bytes(num_inputs), stride = record_bytes(type.plain.format, num_inputs);
  require(rows.size() % row_bytes == 0, "bytes that make whole rows", rows.size());
  std::vector<uint8_t> records(rows.size() / row_bytes * stride);
  type.plain.to_records(rows.data(), rows.size() / row_bytes, num_inputs, records.data());
  return to_array(std::move(records), stride);
}

// Views as [block or state][head or channel][word], which keep the executor alive.
std::vector<nb::ndarray<nb::numpy, uint32_t>> cache_planes(const Executor& executor, std::optional<int> table) {
  const CacheMemory memory = executor.cache_memory(table);
  std::vector<nb::ndarray<nb::numpy, uint32_t>> views;
  for (const Plane& plane : memory.planes) {
    const size_t shape[] = {memory.count, plane.num_parts, plane.num_words};
    const int64_t strides[] = {int64_t(memory.stride), int64_t(plane.part_stride), int64_t(plane.word_stride)};
    views.emplace_back(memory.data + plane.offset, 3, shape, nb::find(executor), strides);
  }
  return views;
}

std::vector<size_t> place(Runtime& runtime, const std::vector<std::shared_ptr<Matrix>>& matrices) {
  std::vector<std::span<uint8_t>> memory;
  for (const std::shared_ptr<Matrix>& matrix : matrices) {
    require(matrix != nullptr, "matrices to place");
    memory.push_back(matrix->bytes());
  }
  return runtime.place(memory);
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
  module.def("set_grid", [](const std::string& block_type, const Bytes& values) {
    set_grid(block_type, {reinterpret_cast<const int8_t*>(values.data()), values.size()});
  });
  module.def("block_format", [](const std::string& block_type) { return block_type_named(block_type).held.format; });
  module.def("blocks_to_records", &blocks_to_records);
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
      .def("set", &Deltas::set, "runtime"_a, "slot"_a, "delta"_a.none(), Unlocked());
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
        new (self) CarriedExchange(size, index, [carry](const auto& slots, const auto& memory) {
          const nb::gil_scoped_acquire locked;
          const nb::capsule owner = owner_of(memory);
          nb::list views;
          for (const std::span<uint8_t> slot : slots) views.append(Slot(slot.data(), {slot.size()}, owner).cast());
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
      .value("sigmoid", Activation::sigmoid)
      .value("tanh", Activation::tanh)
      .value("quick_gelu", Activation::quick_gelu)
      .value("log", Activation::log)
      .value("signed_sqrt", Activation::signed_sqrt);
  nb::enum_<LookupKey>(module, "LookupKey")
      .value("token", LookupKey::token)
      .value("position", LookupKey::position)
      .value("segment", LookupKey::segment);
  using Floats = std::vector<float>;
  nb::class_<Clamp>(module, "Clamp").def(nb::init<float, float>());
  nb::class_<Scoring>(module, "Scoring").def(nb::init<float, float, Floats>());
  nb::class_<RecurrenceStage::Weights>(module, "RecurrenceWeights").def(nb::init<Floats, Floats, Floats>());
  nb::class_<Rotation>(module, "Rotation")
      .def(nb::init<std::vector<float>, std::vector<int>, float, int, int, int, int>());
  nb::class_<Visibility>(module, "Visibility").def(nb::init<bool, int, int, int, int, int, int>());
  nb::class_<Routing>(module, "Routing").def(nb::init<int, bool, Floats>());
  nb::class_<Plan>(module, "Plan")
      .def(nb::init<int, std::shared_ptr<Exchange>, std::shared_ptr<Exchange>>(), "max_rows"_a, "tensor"_a.none(),
           "context"_a.none())
      .def("buffer", &Plan::buffer)
      .def("end_prelude", &Plan::end_prelude)
      .def("add_media", &Plan::add_media, "x"_a.none(), "first_column"_a, "out"_a)
      .def("clip", &Plan::clip)
      .def("begin_tail", &Plan::begin_tail)
      .def("name", &Plan::name)
      .def("finish", &Plan::finish, "output"_a.none())
      .def("embed", &Plan::embed, "table"_a, "deltas"_a.none(), "token_bounds"_a, "out"_a, "scale"_a = 1)
      .def("input", &Plan::input)
      .def(
          "norm",
          [](Plan& plan, int x, int size, const Vector& weight, const Vector& bias, float eps, bool centered, int out) {
            plan.norm(x, size, copy_of(weight), copy_of(bias), eps, centered, out);
          },
          "x"_a, "size"_a, "weight"_a, "bias"_a.none(), "eps"_a, "centered"_a, "out"_a)
      .def("activate", &Plan::activate)
      .def("add", &Plan::add)
      .def("mul", &Plan::mul)
      .def(
          "affine",
          [](Plan& plan, int x, const Vector& factors, const Vector& bias, int out) {
            plan.affine(x, copy_of(factors), copy_of(bias), out);
          },
          "x"_a, "factors"_a, "bias"_a.none(), "out"_a)
      .def("soft_cap", &Plan::soft_cap)
      .def("columns", &Plan::columns)
      .def("repeat", &Plan::repeat)
      .def("sum_runs", &Plan::sum_runs)
      .def("add_parts", &Plan::add_parts)
      .def("lookup", &Plan::lookup)
      .def("quantize", &Plan::quantize)
      .def("take_rows", &Plan::take_rows)
      .def("angles", &Plan::angles)
      .def("length_scale", &Plan::length_scale)
      .def("experts", &Plan::experts, "x"_a, "logits"_a, "routing"_a, "gate"_a, "up"_a, "down"_a, "activation"_a,
           "clamp"_a.none(), "inner_width"_a, "inner_bounds"_a, "expert_bounds"_a, "out"_a)
      .def("convolve", &Plan::convolve)
      .def("recurrence", &Plan::recurrence, "q"_a, "k"_a, "v"_a, "decay_gates"_a, "write_gates"_a.none(), "key_dim"_a,
           "weights"_a, "out"_a)
      .def("rope", &Plan::rope)
      .def("linear", &Plan::linear, "x"_a, "main"_a, "activation"_a.none(), "up"_a.none(), "residual"_a.none(), "out"_a)
      .def("gather_columns", &Plan::gather_columns, "x"_a.none(), "bounds"_a, "out"_a)
      .def("gather_rows", &Plan::gather_rows)
      .def("hand_over", &Plan::hand_over)
      .def("deal_blocks", &Plan::deal_blocks)
      .def("key_cache", &Plan::key_cache)
      .def("store", &Plan::store)
      .def("indexer", &Plan::indexer)
      .def("attention", &Plan::attention, "queries"_a, "pools"_a.none(), "cache"_a, "visibility"_a, "scoring"_a,
           "out"_a, "head_bounds"_a = nb::tuple());
}

}  // namespace
}  // namespace headrace

NB_MODULE(_native, module) {
  using namespace headrace;
  // An engine that is still open when the interpreter exits is not a leak.
  nb::set_leak_warnings(false);
  module.def("sample_edited", &sample_edited);
  module.def("num_tasks_run", &ThreadPool::num_tasks_run);
  module.def("supported_isas", &supported_isas);
  module.def("digest_kernels",
             [](const std::string& isa, bool thorough) { return digest_kernels(kernels_for(isa), thorough); });
  nb::class_<Node>(module, "Node").def(nb::init<std::vector<int>, int>());
  nb::class_<Runtime>(module, "Runtime")
      .def(nb::init<const std::string&, int, int, std::vector<Node>>(), nb::arg("isa"), nb::arg("num_threads"),
           nb::arg("num_decode_threads") = 0, nb::arg("nodes") = nb::tuple())
      .def("set_threads", &Runtime::set_threads, Unlocked())
      .def("place", &place, Unlocked())
      .def("measure_peaks", &measure_peaks, Unlocked());
  nb::class_<Work>(module, "Work")
      .def_ro("seconds", &Work::seconds)
      .def_ro("bytes", &Work::bytes)
      .def_ro("num_barriers", &Work::num_barriers)
      .def_ro("products", &Work::products);
  bind_formats(module);
  bind_weights(module);
  bind_exchanges(module);
  bind_plan(module);
  nb::class_<Executor>(module, "Executor")
      .def(nb::init<std::shared_ptr<Runtime>, std::shared_ptr<Plan>, std::vector<int>, int, bool>())
      .def("copy_block", &Executor::copy_block, Unlocked())
      .def("discard_block", &Executor::discard_block, Unlocked())
      .def("cache_planes", &cache_planes, nb::arg("table").none())
      .def("take_profile", &Executor::take_profile, Unlocked())
      .def("forward", &forward)
      .def("begin", &begin_step)
      .def("resume", &Executor::resume, Unlocked())
      .def("body_rows", &body_rows)
      .def("read_out", &read_out);
}
