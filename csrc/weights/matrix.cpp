#include "weights/matrix.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <map>

#include "weights/records.h"

namespace headrace {
namespace {

constexpr size_t kReadBytes = 128 << 10;  // which stay in L2 until they are packed

class File {
 public:
  // Opening a pipe would otherwise wait for a writer.
  explicit File(const std::string& path) : descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {}
  File(const File&) = delete;
  ~File() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  bool read(uint8_t* to, size_t num_bytes, int64_t offset) const {
    return pread(descriptor_, to, num_bytes, offset) == static_cast<ssize_t>(num_bytes);
  }

 private:
  const int descriptor_;
};

}  // namespace

Matrix::Matrix(std::shared_ptr<Arena> arena, Format format, int num_outputs, int num_inputs, std::vector<int> order)
    : format(format),
      num_outputs(num_outputs),
      num_inputs(num_inputs),
      order(std::move(order)),
      arena_(std::move(arena)),
      memory_(arena_->take(packed_bytes(format, num_outputs, num_inputs))) {}

size_t Matrix::packed_bytes(Format format, int num_outputs, int num_inputs) {
  const bool integers = is_integer(format.values);
  require(checked_size(format.span) % kGroupSize == 0 || (integers && format.span == kGroupSize / 2),
          "a scale for 16 integers or for whole groups", format.span);
  require(!is_scaled(format.scales) || (integers && format.scales == Number::int8 && kBlockSize % format.span == 0),
          "float scales, or on integers int8 scales that divide a block");
  require(integers || format.offsets == Offsets::none, "offsets only on integers");
  require(!format.rotated || ((format.values == Number::int4 || format.values == Number::int8) &&
                              format == Format{.values = format.values, .rotated = true}),
          "rotation only in plain int4 and int8");
  require(!is_grid(format.coding) || num_inputs % kBlockSize == 0, "inputs that make whole blocks", num_inputs);
  return ceil_div(checked_size(num_outputs), kLanes) * panel_bytes(format, checked_size(num_inputs));
}

bool Matrix::reads(int width, int num_experts) const {
  if (order.empty()) return num_inputs == width;
  return order.size() == size_t(num_inputs) * num_experts &&
         std::ranges::all_of(order, [&](int input) { return input >= -1 && input < width; });
}

void Matrix::check_rows(int first_row, size_t num_rows) const {
  require(first_row >= 0 && first_row % kLanes == 0, "a first row that is a multiple of 16", first_row);
  require(first_row + num_rows <= size_t(num_outputs), "a last row inside the matrix", first_row + num_rows - 1);
}

template <class Pack>
bool Matrix::fill(Runtime& runtime, int first_row, Rows rows, size_t row_bytes, Pack pack) {
  require(rows.size() % row_bytes == 0, "bytes that make whole rows", rows.size());
  check_rows(first_row, rows.size() / row_bytes);
  const Runtime::Entry entry(runtime);
  const int num_rows = static_cast<int>(rows.size() / row_bytes);
  std::atomic<bool> representable = true;
  runtime.pool.run(ceil_div(num_rows, kLanes), [&](int panel, int thread) {
    const int row = panel * kLanes;
    uint8_t* to = panel_at(first_row + row);
    if (!pack(&rows[row * row_bytes], std::min(kLanes, num_rows - row), to, thread)) representable = false;
  });
  return representable;
}

bool Matrix::fill_floats(Runtime& runtime, int first_row, Number source, Rows rows) {
  require(!is_scaled(source) && (format.rotated || source == format.values), "rows in the matrix's own float format");
  require(reinterpret_cast<uintptr_t>(rows.data()) % (bit_width(source) / 8) == 0, "aligned rows");
  return fill(runtime, first_row, rows, size_t(num_inputs) * bit_width(source) / 8,
              [&](const uint8_t* from, int num_rows, uint8_t* panel, int) {
                return runtime.kernels.pack_panel(from, source, num_rows, num_inputs, format, panel);
              });
}

bool Matrix::fill_records(Runtime& runtime, int first_row, Rows rows) {
  require(is_scaled(format.values) && format.coding == Coding::none, "records only for plain scaled numbers");
  return fill(runtime, first_row, rows, record_bytes(format, num_inputs),
              [&](const uint8_t* from, int num_rows, uint8_t* panel, int) {
                return pack_records(from, num_rows, format, num_inputs, panel);
              });
}

const BlockType& Matrix::own_block_type(const std::string& name) const {
  const BlockType& type = block_type_named(name, num_inputs);
  require(type.held.format == format, "blocks of the matrix's format", name);
  return type;
}

bool Matrix::pack_blocks(const BlockType& type, const uint8_t* rows, int num_rows, uint8_t* records,
                         uint8_t* panel) const {
  type.held.to_records(rows, num_rows, num_inputs, records);
  return pack_records(records, num_rows, format, num_inputs, panel);
}

bool Matrix::fill_blocks(Runtime& runtime, int first_row, const std::string& block_type, Rows rows) {
  const BlockType& type = own_block_type(block_type);
  return fill(runtime, first_row, rows, type.row_bytes(num_inputs),
              [&](const uint8_t* from, int num_rows, uint8_t* panel, int thread) {
                float* records = runtime.scratch(thread, kLanes * record_bytes(format, num_inputs) / sizeof(float));
                return pack_blocks(type, from, num_rows, reinterpret_cast<uint8_t*>(records), panel);
              });
}

bool Matrix::fill_from_files(Runtime& runtime, const std::vector<FileRun>& runs) {
  struct Task {
    const FileRun& run;
    const File& file;
    const BlockType* type;
    size_t row_bytes;
    int first, count;  // of the run's rows
  };
  std::map<std::string, File> files;
  std::vector<Task> tasks;
  for (const FileRun& run : runs) {
    const Matrix& matrix = *run.matrix;
    matrix.check_rows(run.first_row, checked_size(run.num_rows));
    const BlockType* type = run.block_type.empty() ? nullptr : &matrix.own_block_type(run.block_type);
    require(type || !is_scaled(matrix.format.values), "blocks or floats in a file");
    require(run.offset >= 0 && run.offset < INT64_MAX / 2, "an offset inside a file", run.offset);
    require(run.path.find('\0') == std::string::npos, "a path without null bytes");
    const size_t row_bytes =
        type ? type->row_bytes(matrix.num_inputs) : panel_bytes(matrix.format, matrix.num_inputs) / kLanes;
    const int task_rows = round_up(static_cast<int>(kReadBytes / row_bytes + 1), kLanes);
    const File& file = files.try_emplace(run.path, run.path).first->second;
    for (int row = 0; row < run.num_rows; row += task_rows)
      tasks.push_back({run, file, type, row_bytes, row, std::min(task_rows, run.num_rows - row)});
  }
  const Runtime::Entry entry(runtime);
  std::atomic<bool> sound = true;
  runtime.pool.run(static_cast<int>(tasks.size()), [&](int index, int thread) {
    const auto& [run, file, type, row_bytes, first, count] = tasks[index];
    const Matrix& matrix = *run.matrix;
    const size_t num_bytes = count * row_bytes, spare = kLanes * record_bytes(matrix.format, matrix.num_inputs);
    auto* rows = reinterpret_cast<uint8_t*>(runtime.scratch(thread, (num_bytes + spare) / sizeof(float) + 1));
    bool fits = file.read(rows, num_bytes, run.offset + first * row_bytes);
    for (int row = 0; fits && row < count; row += kLanes) {
      const int num_rows = std::min(kLanes, count - row);
      uint8_t *from = rows + row * row_bytes, *panel = matrix.panel_at(run.first_row + first + row);
      fits = type ? matrix.pack_blocks(*type, from, num_rows, rows + num_bytes, panel)
                  : runtime.kernels.pack_panel(from, matrix.format.values, num_rows, matrix.num_inputs, matrix.format,
                                               panel);
    }
    if (!fits) sound = false;
  });
  return sound;
}

}  // namespace headrace
