// What the stages of a step share. A stage is one parallel loop; the threads meet between stages.
#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <vector>

#include "executor/buffer.h"
#include "executor/profile.h"

namespace headrace {

constexpr int kNoBlock = -1;

// Consecutive tokens of one sequence.
struct Chunk {
  std::vector<int> token_ids;
  int start;  // the first token's position
  // For each cache group, the sequence's blocks through the last token. Those that no token sees may be kNoBlock.
  std::vector<std::vector<int>> block_tables;
  int prompt_length;
  std::vector<float> frequencies;          // in place of the plan's, if not empty
  std::vector<int> coordinates;            // [token][3] in place of positions, if not empty
  std::vector<int> earlier_coordinates;    // likewise, of some tokens before `start`
  std::vector<float> embeddings;           // [token][width] in place of the table's, for the leading tokens
  std::vector<float> inputs;               // [token][column] for the plan's input ops
  std::vector<int> media_rows;             // the tokens, in order, for which a tower has made rows
  std::vector<float> media;                // [media row][column]
  std::vector<std::pair<int, int>> spans;  // runs of positions that attend to each other both ways, in order
  int pair_start;                          // the position of a pair's second text, or 0
  int state_slot;                          // the sequence's recurrent state
  int state_source;                        // a slot to copy it from first, or -1
  int state_snapshot;                      // a slot to copy it to afterwards, or -1
  int num_drafts;                          // the last tokens, which leave the state as it was
  int adapter_slot;                        // or -1

  // Of the token at this index, which may lie before the chunk. 0 if that one's is not known.
  int coordinate(int index, int axis) const {
    if (coordinates.empty()) return std::max(0, start + index);
    if (index >= 0) return coordinates[3 * index + axis];
    return size_t(-3 * index) <= earlier_coordinates.size() ? earlier_coordinates.end()[3 * index + axis] : 0;
  }
  int num_certain() const { return static_cast<int>(token_ids.size()) - num_drafts; }
};

struct Row {
  const Chunk* chunk;
  int index;  // within the chunk

  int position() const { return chunk->start + index; }
  // Some columns of the token's row of media, or null if it has none.
  const float* media(int first_column, int width) const {
    const auto found = std::ranges::lower_bound(chunk->media_rows, index);
    if (found == chunk->media_rows.end() || *found != index) return nullptr;
    const size_t num_columns = chunk->media.size() / chunk->media_rows.size();
    require(size_t(first_column) + width <= num_columns, "wider rows of media", num_columns);
    return &chunk->media[(found - chunk->media_rows.begin()) * num_columns + first_column];
  }
  int token_id() const { return chunk->token_ids[index]; }
};

// [slot][recurrent op]
struct States {
  float* data;
  size_t slot_floats;

  float* at(int slot) const { return data + slot * slot_floats; }
};

// One cache group, as [block][attention op][KV head].
struct Cache {
  uint8_t* data;
  size_t block_stride;

  uint8_t* at(int block_id, size_t offset) const { return data + block_id * block_stride + offset; }
};

// Where one op keeps its heads or channels, within a block or a state. Offsets and strides count 32-bit words.
struct Plane {
  size_t offset;
  size_t num_parts, part_stride;
  size_t num_words, word_stride;  // of one part
};

// Tensor ranks take the readouts in turn: this one has rows first, first + stride, ... of the tail.
struct Turn {
  int first = 0, stride = 1;

  bool has(int row) const { return row % stride == first; }
};

// One of some equal runs of a row's columns, such as those of one KV head.
struct Part {
  int index = 0, count = 1;

  int size(int total) const { return total / count; }
  int begin(int total) const { return index * size(total); }
  int end(int total) const { return begin(total) + size(total); }
};

struct Step {
  Runtime& runtime;
  std::span<const Cache> caches;  // by block table
  States states;
  int first_row, num_rows;       // that this rank computes: all, unless context ranks share them
  std::span<const int> slots{};  // each row's adapter, or empty if none has one
  // In the body.
  std::span<const Chunk> chunks{};
  std::span<const int> first_rows{};  // of each chunk
  std::span<const Row> rows{};
  std::span<const int> row_bounds{};  // of the context ranks
  // In the tail.
  std::span<const int> taken{};  // the body's row behind each row
  Turn turn{};
};

class Stage {
 public:
  virtual ~Stage() = default;
  virtual void run(const Step& step) = 0;
  // Of the latest run, without the time.
  virtual Work work() const { return {}; }
  // The weights that each thread read first in the latest run, and will most likely read first in the next.
  virtual std::span<const ThreadPool::Bytes> first_reads() const { return {}; }

  std::string name;  // in a profile
};

}  // namespace headrace
