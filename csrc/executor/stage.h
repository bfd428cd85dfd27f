// What the stages of a step share. A stage is one parallel loop; the threads meet between stages.
#pragma once

#include <span>
#include <vector>

#include "executor/runtime.h"

namespace headrace {

// Consecutive tokens of one sequence.
struct Chunk {
  std::vector<int> token_ids;
  int start;                   // the first token's position
  std::vector<int> block_ids;  // the sequence's cache blocks, through the last token
};

struct Row {
  int token_id;
  int position;
  int block_id;
};

// [block][attention op][KV head]
struct Cache {
  uint8_t* data;
  size_t block_stride;

  uint8_t* at(int block_id, size_t offset) const { return data + block_id * block_stride + offset; }
};

struct Step {
  Runtime& runtime;
  Cache cache;
  int num_rows;
  std::span<const Chunk> chunks;  // in the body
  std::span<const Row> rows;      // in the body
  std::span<const int> taken;     // in the tail: the body's row behind each row
};

// A value [rows, width] as float32, or as activation groups. Float rows are padded to whole groups.
class Buffer {
 public:
  Buffer(int max_rows, int width, bool grouped)
      : width(checked_size(width)),
        grouped(grouped),
        stride(grouped ? ceil_div(width, kGroupSize) : round_up(width, kGroupSize)),
        memory_(max_rows * stride * (grouped ? sizeof(ActivationGroup) : sizeof(float))) {}

  float* floats(int row) const { return memory_.data<float>() + row * stride; }
  ActivationGroup* groups(int row) const { return memory_.data<ActivationGroup>() + row * stride; }

  const int width;
  const bool grouped;
  const size_t stride;

 private:
  Mapping memory_;
};

class Stage {
 public:
  virtual ~Stage() = default;
  virtual void run(const Step& step) = 0;
};

}  // namespace headrace
