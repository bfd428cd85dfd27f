#pragma once

#include <cfenv>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/dispatch.h"
#include "runtime/memory.h"
#include "runtime/thread_pool.h"

namespace headrace {

// Everything from Python passes one of these before it can become an address.
inline void require(bool condition, const char* expectation) {
  if (!condition) throw std::invalid_argument(std::string("the CPU back end expects ") + expectation);
}

// Keeps every product of two sizes far from overflow.
constexpr int kMaxSize = 1 << 24;
inline int checked_size(int size) {
  require(size > 0 && size <= kMaxSize, "sizes from 1 to 2^24");
  return size;
}

// One engine's kernels, threads and per-thread working memory.
class Runtime {
 public:
  // Held for a call from Python. It undoes any flush-to-zero or rounding mode that another library has set.
  class Entry {
   public:
    explicit Entry(Runtime& runtime) : lock_(runtime.mutex_) {
      std::fegetenv(&outside_);
      std::fesetenv(FE_DFL_ENV);
    }
    ~Entry() { std::fesetenv(&outside_); }

   private:
    std::lock_guard<std::mutex> lock_;
    std::fenv_t outside_;
  };

  Runtime(const std::string& isa, int num_threads)
      : kernels(kernels_for(isa)), pool(checked_size(num_threads)), scratch_(num_threads) {}

  // Valid until this thread asks again.
  float* scratch(int thread, size_t num_floats) {
    Mapping& memory = scratch_[thread];
    if (memory.num_bytes() < num_floats * sizeof(float)) memory = Mapping(2 * num_floats * sizeof(float));
    return memory.data<float>();
  }

  const Kernels& kernels;
  ThreadPool pool;

 private:
  std::vector<Mapping> scratch_;
  std::mutex mutex_;
};

}  // namespace headrace
