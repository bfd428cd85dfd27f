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
  // `num_rows` are those of a step, which decide how many threads take part. With none, that stays as it is.
  class Entry {
   public:
    explicit Entry(Runtime& runtime, int num_rows = kMaxSize) : runtime_(runtime) {
      require(runtime.holder_ != std::this_thread::get_id(), "no call from inside one of its own");
      runtime.mutex_.lock();
      runtime.holder_ = std::this_thread::get_id();
      std::fegetenv(&outside_);
      std::fesetenv(FE_DFL_ENV);
      runtime.pool.enter();
      if (num_rows) runtime.pool.set_num_threads(runtime.threads_for(num_rows));
    }
    Entry(const Entry&) = delete;
    ~Entry() {
      runtime_.pool.leave();
      std::fesetenv(&outside_);
      runtime_.holder_ = std::thread::id();
      runtime_.mutex_.unlock();
    }

   private:
    Runtime& runtime_;
    std::fenv_t outside_;
  };

  static constexpr int kMaxThreads = 4096;

  // Memory sets the pace of a step of up to this many rows, and fewer threads may be enough to saturate it.
  static constexpr int kMaxDecodeRows = 4;

  // Without a count of its own, decoding has all the threads.
  Runtime(const std::string& isa, int num_threads, int num_decode_threads = 0, std::vector<Node> nodes = {})
      : kernels(kernels_for(isa)),
        pool(checked_range(num_threads, 1, kMaxThreads, "counts of threads"), std::move(nodes)),
        scratch_(num_threads) {
    set_threads(num_threads, num_decode_threads ? num_decode_threads : num_threads);
  }

  // How many of the pool's threads take part in large steps, and in those of a few rows.
  void set_threads(int for_prefill, int for_decode) {
    const Entry entry(*this, 0);
    num_prefill_threads_ = checked_range(for_prefill, 1, pool.max_threads, "counts of threads");
    num_decode_threads_ = checked_range(for_decode, 1, pool.max_threads, "counts of threads");
  }

  // Commits the memory of matrices that are not filled yet, each part in the node whose threads will read it. Returns
  // the bytes of each node.
  std::vector<size_t> place(std::span<const std::span<uint8_t>> matrices) {
    const Entry entry(*this);
    std::vector<size_t> by_thread(pool.nodes.size() ? pool.max_threads : 0), by_node(pool.nodes.size());
    const int count = static_cast<int>(by_thread.size());
    pool.run(count, [&](int reader, int thread) {
      pool.away(thread, [&] { by_thread[reader] = pool.nodes.touch(reader, matrices); });
    });
    for (int reader = 0; reader < count; ++reader) by_node[pool.nodes.node_of(reader)] += by_thread[reader];
    return by_node;
  }

  // Valid until this thread asks again.
  float* scratch(int thread, size_t num_floats) { return scratch_[thread].reserve(num_floats); }

  const Kernels& kernels;
  ThreadPool pool;

  int threads_for(int num_rows) const {
    return num_rows <= kMaxDecodeRows ? num_decode_threads_ : num_prefill_threads_;
  }

 private:
  int num_prefill_threads_ = 1, num_decode_threads_ = 1;
  std::vector<Scratch> scratch_;
  std::mutex mutex_;
  std::atomic<std::thread::id> holder_{};  // of the mutex
};

}  // namespace headrace
