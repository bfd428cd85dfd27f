#pragma once

#include <span>
#include <utility>
#include <vector>

#include "runtime/checks.h"
#include "runtime/memory.h"

namespace headrace {

// One mapping for many matrices, so that small ones lie on huge pages too. Those on it keep it alive.
class Arena {
 public:
  explicit Arena(size_t num_bytes) : memory_(num_bytes) {}

  std::span<uint8_t> take(size_t num_bytes) {
    require(num_bytes <= memory_.num_bytes() - num_taken_, "a matrix whose bytes fit the arena", num_bytes);
    uint8_t* next = memory_.data() + std::exchange(num_taken_, num_taken_ + num_bytes);
    return {kGuardsMemory ? guarded_.emplace_back(num_bytes).data() : next, num_bytes};
  }

 private:
  Mapping memory_;
  size_t num_taken_ = 0;
  std::vector<Mapping> guarded_;
};

}  // namespace headrace
