#pragma once

#include <sys/types.h>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace headrace {

// Persistent workers for short parallel loops. Each thread starts on its own consecutive share of the tasks and then
// steals. A loop ends when its tasks are done, not when every thread has turned up, so a descheduled or sleeping worker
// delays nobody. Idle workers spin for about as long as a gap between steps, then sleep.
class ThreadPool {
 public:
  explicit ThreadPool(int num_threads);
  ~ThreadPool();

  int num_threads() const { return num_threads_; }

  // The tasks that callers of any pool have run themselves. It tells a long step from one that is stuck.
  static uint64_t num_tasks_run() { return num_tasks_run_.load(std::memory_order_relaxed); }

  // Calls body(task, thread) for every task, the caller being thread 0, and rethrows a task's exception.
  // One loop at a time.
  template <class Body>
  void run(int num_tasks, const Body& body) {
    if (num_tasks <= 1 || num_threads_ == 1) {
      for (int task = 0; task < num_tasks; ++task, count_task()) body(task, 0);
      return;
    }
    body_ = &body;
    call_ = [](const void* erased, int task, int thread) { (*static_cast<const Body*>(erased))(task, thread); };
    dispatch(num_tasks);
  }

 private:
  // The unclaimed tasks [begin, end), as end << 32 | begin.
  struct alignas(128) Share {
    std::atomic<uint64_t> range{0};
  };
  // Apart, because a forked child must abandon it: the threads that it names and that wait on it are not there.
  struct Workers {
    std::mutex mutex;
    std::condition_variable wake;
    std::vector<std::thread> threads;
  };

  // Not one atomic addition, which would cost more. Two callers at once only make the count grow more slowly.
  static void count_task() { num_tasks_run_.store(num_tasks_run() + 1, std::memory_order_relaxed); }
  void dispatch(int num_tasks);
  void work(int thread);
  void serve(int thread);
  void await_loop(uint64_t seen);
  void stop();

  alignas(128) static inline std::atomic<uint64_t> num_tasks_run_{0};
  const int num_threads_;
  const pid_t process_;
  std::vector<Share> shares_;
  std::unique_ptr<Workers> workers_;
  // A worker reads these only while it holds a task, so they belong to that task's loop.
  const void* body_ = nullptr;
  void (*call_)(const void*, int, int) = nullptr;
  std::exception_ptr error_;
  std::atomic<bool> failed_{false};
  alignas(128) std::atomic<int> num_unfinished_{0};
  alignas(128) std::atomic<uint64_t> num_loops_{0};
  std::atomic<int> num_sleeping_{0};
  std::atomic<bool> stopping_{false};
};

}  // namespace headrace
