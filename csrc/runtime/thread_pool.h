#pragma once

#include <sys/types.h>

#include <array>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "runtime/numa.h"
#include "runtime/stalls.h"

namespace headrace {

// Persistent workers for short parallel loops. Each thread starts on its own consecutive share of the tasks and then
// steals. A loop ends when its tasks are done, not when every thread has turned up, so a descheduled or sleeping worker
// delays nobody. Idle workers spin for about as long as a gap between steps, then sleep.
class ThreadPool {
 public:
  using Bytes = std::span<const uint8_t>;

  static constexpr int kMaxAdditions = 64;  // to one loop

  explicit ThreadPool(int max_threads, std::vector<Node> nodes = {});
  ~ThreadPool();

  const int max_threads;
  const Nodes nodes;

  // That share a loop. They are spread evenly over all the threads, and so over the nodes. The others sleep.
  int num_threads() const { return num_threads_.load(std::memory_order_relaxed); }
  void set_num_threads(int count);

  // The tasks that callers of any pool have run themselves. It tells a long step from one that is stuck.
  static uint64_t num_tasks_run() { return num_tasks_run_.load(std::memory_order_relaxed); }
  // The loops that threads have shared. Each has ended in one barrier.
  uint64_t num_barriers() const { return num_barriers_; }

  // Between these the caller runs only loops and the code that joins them. If it loses its core, a worker may move it.
  void enter() { stalls_.begin(0); }
  void leave() {
    stalls_.end(0);
    ahead_ = {};
  }
  // For a call in which no other thread may move this one, as it may sleep, run Python or change its own mask.
  template <class Function>
  void away(int thread, const Function& function) {
    const bool has_begun = stalls_.has_begun(thread);
    stalls_.end(thread);
    function();
    if (has_begun) stalls_.begin(thread);
  }

  // Calls body(task, thread) for every task, the caller being thread 0, and rethrows a task's exception.
  // One loop at a time.
  template <class Body>
  void run(int num_tasks, const Body& body) {
    if (num_tasks <= 1 || num_threads() == 1) {
      for (int task = 0; task < num_tasks; ++task, count_task()) body(task, 0);
      return;
    }
    dispatch(num_tasks, {}, erased(body));
  }

  // Likewise, with shares that the caller has cut: `ends` has the end of each thread's. The tasks may add others.
  template <class Body>
  void run_shares(std::span<const int> ends, const Body& body) {
    dispatch(ends.back(), ends, erased(body));
  }

  // From a task of run_shares(): adds the tasks [begin, end) to its loop, for any thread that runs out of work. They
  // see what this task has written so far.
  void add_tasks(int begin, int end);

  // For the next loop only: the memory that each thread will read first in the loop after it. A thread that has run out
  // of tasks prefetches that while it waits.
  void read_ahead(std::span<const Bytes> by_share) { ahead_ = by_share; }

 private:
  struct Call {
    const void* body;
    void (*function)(const void*, int, int);
  };
  struct alignas(128) Share {
    std::atomic<uint64_t> range{0};  // the unclaimed tasks [begin, end), as end << 32 | begin
    // A worker may see these from different loops, or after the memory has gone. Prefetching that is harmless.
    std::atomic<uintptr_t> ahead{0};
    std::atomic<size_t> ahead_bytes{0};
  };
  // Apart, because a forked child must abandon it: the threads that it names and that wait on it are not there.
  struct Workers {
    std::mutex mutex;
    std::condition_variable wake;     // for a loop
    std::condition_variable resized;  // for a place among num_threads()
    std::vector<std::thread> threads;
  };

  template <class Body>
  static Call erased(const Body& body) {
    return {&body, [](const void* own, int task, int thread) { (*static_cast<const Body*>(own))(task, thread); }};
  }
  // Not one atomic addition, which would cost more. Two callers at once only make the count grow more slowly.
  static void count_task() { num_tasks_run_.store(num_tasks_run() + 1, std::memory_order_relaxed); }
  // -1 if the thread has none.
  int share_of(int thread) const;
  void dispatch(int num_tasks, std::span<const int> ends, Call call);
  void work(int thread, int own_share);
  int drain(Share& share, bool from_front, int thread);
  template <class Condition>
  bool await(int thread, int own_share, Condition has_news);
  void serve(int thread);
  void stop();

  alignas(128) static inline std::atomic<uint64_t> num_tasks_run_{0};
  const pid_t process_;
  std::atomic<int> num_threads_;
  std::vector<Share> shares_;
  std::array<Share, kMaxAdditions> additions_;
  Stalls stalls_;
  std::unique_ptr<Workers> workers_;
  // Only the caller uses these.
  alignas(128) std::span<const Bytes> ahead_;
  uint64_t num_barriers_ = 0;
  // A worker reads these only while it holds a task, so they belong to that task's loop.
  Call call_{};
  std::exception_ptr error_;
  std::atomic<bool> failed_{false};
  alignas(128) std::atomic<int> num_unfinished_{0};
  alignas(128) std::atomic<uint64_t> num_offers_{0};  // of tasks: loops, and additions to them
  std::atomic<int> num_additions_{0};
  std::atomic<int> num_sleeping_{0};
  std::atomic<bool> stopping_{false};
};

}  // namespace headrace
