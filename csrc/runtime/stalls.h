// Keeps a step going when the system gives one of its cores to another process.
//
// A thread that loses its core in the middle of a task would hold up all the others for a time slice, which is as long
// as a hundred loops. So a thread that waits for it lends it its own core. Of the two, the worker then goes to the
// contended core and waits for its turn there without a task, and the caller keeps the free one.
// Masks are narrowed only to make a move, and then restored. Outside Linux nothing is moved.
#pragma once

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <vector>

namespace headrace {

// Thread 0 is the pool's caller.
class Stalls {
 public:
  explicit Stalls(int num_threads);

  // Between these two, which a thread calls for itself, others may wait for it and may move it.
  void begin(int thread);
  void end(int thread);
  bool has_begun(int thread) const { return threads_[thread].state.load(std::memory_order_relaxed) != State::away; }

  void note_cpu(int thread);
  void forget_cpu(int thread) { cpus_[thread] = -1; }
  // Whether another of the threads was last seen on this one's processor, and so may be waiting for it.
  bool shares_cpu(int thread) const;

  // From a worker that shares its processor so: moves to one that none of the threads is on. The system leaves two
  // threads together for tens of milliseconds when every other core has some work, however unimportant.
  void spread_out(int thread);

  // Whether the caller has lately lost one core after another, as when two engines have the same ones. No core is then
  // free to lend, so nothing is moved for a while, and waiting threads should yield.
  bool is_crowded() const { return Clock::now() < crowded_until_.load(std::memory_order_relaxed); }

  // From the caller: brings any worker that has begun and is not running to the caller's processor.
  void rescue_workers();
  // From a worker: changes places with the caller, if that has begun and is not running.
  void rescue_caller(int thread);
  // Whether a worker is on a borrowed processor, and should take no further task.
  bool must_return(int thread) const { return threads_[thread].return_to.load(std::memory_order_relaxed) >= 0; }
  void return_if_due(int thread);

 private:
  using Clock = std::chrono::steady_clock;
  enum class State { away, begun, being_moved };
  struct alignas(128) Thread {
    std::atomic<State> state{State::away};
    std::atomic<int> return_to{-1};  // a processor
    std::atomic<int> clock{0};       // of its processor time
    pthread_t handle{};              // others read this only while they move it
    Clock::time_point next_spreading{};
    Clock::time_point first_swap{};  // with the caller, of the latest run of them
    int num_swaps = 0;
  };

  bool has_other_on(int cpu, int thread) const;
  bool is_stalled(int thread) const;
  // Brings `thread` to the processor that this is called on. `worker` is the one of the two that will then leave it.
  void lend(int thread, int worker);

  std::atomic<Clock::time_point> crowded_until_{};
  std::vector<Thread> threads_;
  std::vector<std::atomic<int>> cpus_;  // apart, as these seldom change and every waiting thread reads them
};

}  // namespace headrace
