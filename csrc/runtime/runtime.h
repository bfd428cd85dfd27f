#pragma once

#include <atomic>
#include <cfenv>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "kernels/dispatch.h"
#include "runtime/checks.h"
#include "runtime/memory.h"
#include "runtime/thread_pool.h"

namespace headrace {

// One engine's kernels, threads and per-thread working memory.
class Runtime {
 public:
  // Held for a call from Python. It undoes any flush-to-zero or rounding mode that another library has set.
  // Let the GIL go first: the holder may need it, to carry an exchange or to drop a Python object.
  class Entry {
   public:
    explicit Entry(Runtime& runtime) : runtime_(runtime) {
      require(runtime.holder_ != std::this_thread::get_id(), "no call from inside one of its own");
      runtime.mutex_.lock();
      runtime.holder_ = std::this_thread::get_id();
      std::fegetenv(&outside_);
      std::fesetenv(FE_DFL_ENV);
    }
    Entry(const Entry&) = delete;
    ~Entry() {
      std::fesetenv(&outside_);
      runtime_.holder_ = std::thread::id();
      runtime_.mutex_.unlock();
    }

   private:
    Runtime& runtime_;
    std::fenv_t outside_;
  };

  static constexpr int kMaxThreads = 4096;

  Runtime(const std::string& isa, int num_threads)
      : kernels(kernels_for(isa)),
        pool(checked_range(num_threads, 1, kMaxThreads, "counts of threads")),
        scratch_(num_threads) {}

  // Valid until this thread asks again.
  float* scratch(int thread, size_t num_floats) { return scratch_[thread].reserve(num_floats); }

  const Kernels& kernels;
  ThreadPool pool;

 private:
  std::vector<Scratch> scratch_;
  std::mutex mutex_;
  std::atomic<std::thread::id> holder_{};  // of the mutex
};

}  // namespace headrace
