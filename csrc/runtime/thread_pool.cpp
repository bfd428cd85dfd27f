#include "runtime/thread_pool.h"

#include <unistd.h>

#include <cfenv>
#include <utility>

#include "runtime/spin.h"

namespace headrace {
namespace {

constexpr int kEmptyShares = 4;  // in a row, after which a worker stops looking for tasks

// Owners take from the front and thieves from the back, so that an owner's memory stays sequential. -1 if none is left.
int claim(std::atomic<uint64_t>& share, bool from_front) {
  uint64_t range = share.load(std::memory_order_relaxed);
  while (true) {
    const auto begin = static_cast<uint32_t>(range), end = static_cast<uint32_t>(range >> 32);
    if (begin == end) return -1;
    const uint64_t rest = from_front ? range + 1 : range - (uint64_t{1} << 32);
    if (share.compare_exchange_weak(range, rest, std::memory_order_acquire)) return from_front ? begin : end - 1;
  }
}

}  // namespace

ThreadPool::ThreadPool(int num_threads)
    : num_threads_(num_threads), process_(getpid()), shares_(num_threads), workers_(std::make_unique<Workers>()) {
  try {
    for (int thread = 1; thread < num_threads; ++thread)
      workers_->threads.emplace_back(&ThreadPool::serve, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() {
  if (getpid() == process_) {
    stop();
  } else {
    static_cast<void>(workers_.release());
  }
}

void ThreadPool::stop() {
  {
    const std::lock_guard lock(workers_->mutex);
    stopping_ = true;
    ++num_loops_;
  }
  workers_->wake.notify_all();
  for (std::thread& thread : workers_->threads) thread.join();
}

void ThreadPool::dispatch(int num_tasks) {
  num_unfinished_.store(num_tasks, std::memory_order_relaxed);
  const auto boundary = [&](uint64_t thread) { return (thread * num_tasks + num_threads_ - 1) / num_threads_; };
  for (int thread = 0; thread < num_threads_; ++thread) {
    shares_[thread].range.store(boundary(thread + 1) << 32 | boundary(thread), std::memory_order_release);
  }
  ++num_loops_;
  if (num_sleeping_ > 0 && getpid() == process_) {
    const std::lock_guard lock(workers_->mutex);
    workers_->wake.notify_all();
  }
  work(0);
  while (!spin_briefly([&] { return num_unfinished_.load(std::memory_order_acquire) == 0; })) {
  }
  if (failed_.load(std::memory_order_relaxed)) {
    failed_ = false;
    std::rethrow_exception(std::exchange(error_, nullptr));
  }
}

void ThreadPool::work(int thread) {
  int num_done = 0;
  // The caller visits every share, so the others may give up early: with 64 threads, all visiting all would take longer
  // than a decode step's loops do.
  for (int offset = 0, patience = kEmptyShares; offset < num_threads_ && (patience-- > 0 || thread == 0); ++offset) {
    std::atomic<uint64_t>& share = shares_[(thread + offset) % num_threads_].range;
    for (int task; (task = claim(share, offset == 0)) >= 0; ++num_done) {
      patience = kEmptyShares;
      if (thread == 0) count_task();
      try {
        call_(body_, task, thread);
      } catch (...) {
        if (!failed_.exchange(true)) error_ = std::current_exception();
      }
    }
  }
  if (num_done) num_unfinished_.fetch_sub(num_done, std::memory_order_release);
}

void ThreadPool::serve(int thread) {
  std::fesetenv(FE_DFL_ENV);
  for (uint64_t seen = 0;;) {
    await_loop(seen);
    seen = num_loops_;
    if (stopping_) return;
    work(thread);
  }
}

void ThreadPool::await_loop(uint64_t seen) {
  const auto started = [&] { return num_loops_ != seen; };
  if (spin_until(started)) return;
  std::unique_lock lock(workers_->mutex);
  ++num_sleeping_;
  workers_->wake.wait(lock, started);
  --num_sleeping_;
}

}  // namespace headrace
