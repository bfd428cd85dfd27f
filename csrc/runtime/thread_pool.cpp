#include "runtime/thread_pool.h"

#include <unistd.h>

#include <algorithm>
#include <cfenv>
#include <utility>

#include "runtime/checks.h"
#include "runtime/spin.h"

namespace headrace {
namespace {

constexpr int kEmptyShares = 4;                       // in a row, after which a worker stops looking for tasks
constexpr int kLoopsBetweenHomings = 1024;            // about ten tokens
constexpr std::chrono::microseconds kFirstCheck{10};  // for a stalled thread; each later one waits twice as long
constexpr std::chrono::microseconds kLongWait{200};

uint64_t range_of(uint64_t begin, uint64_t end) { return end << 32 | begin; }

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

// Brings memory into L2 until has_ended(), in four streams as the products read it.
template <class Condition>
void prefetch_until(uintptr_t first, size_t num_bytes, Condition has_ended) {
  constexpr size_t kStreams = 4, kLineBytes = 64;
  constexpr size_t kMaxStreamBytes = 64 << 10;  // all four fill half of the smaller L2 caches
  const size_t stream_bytes = num_bytes / kStreams;
  for (size_t offset = 0; offset < std::min(stream_bytes, kMaxStreamBytes) && !has_ended(); offset += kLineBytes) {
    for (size_t stream = 0; stream < kStreams; ++stream)
      __builtin_prefetch(reinterpret_cast<const void*>(first + stream * stream_bytes + offset), 0, 2);
  }
}

}  // namespace

ThreadPool::ThreadPool(int max_threads, std::vector<Node> nodes)
    : max_threads(max_threads),
      nodes(std::move(nodes), max_threads),
      process_(getpid()),
      num_threads_(max_threads),
      shares_(max_threads),
      stalls_(max_threads),
      workers_(std::make_unique<Workers>()) {
  try {
    for (int thread = 1; thread < max_threads; ++thread)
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
    ++num_offers_;
  }
  workers_->wake.notify_all();
  workers_->resized.notify_all();
  for (std::thread& thread : workers_->threads) thread.join();
}

void ThreadPool::set_num_threads(int count) {
  if (checked_range(count, 1, max_threads, "counts of threads") == num_threads()) return;
  num_threads_ = count;
  if (getpid() != process_) return;
  const std::lock_guard lock(workers_->mutex);
  workers_->resized.notify_all();
}

// Share s belongs to thread s * max_threads / num_threads().
int ThreadPool::share_of(int thread) const {
  const int count = num_threads(), share = (thread * count + max_threads - 1) / max_threads;
  return share * max_threads / count == thread ? share : -1;
}

void ThreadPool::add_tasks(int begin, int end) {
  if (begin == end) return;
  const int index = num_additions_.fetch_add(1, std::memory_order_relaxed);
  require(index < kMaxAdditions, "fewer additions to a loop");
  num_unfinished_.fetch_add(end - begin, std::memory_order_relaxed);
  additions_[index].range.store(range_of(begin, end), std::memory_order_release);
  ++num_offers_;
}

// False if it is time to sleep. A yield gives up the rest of a time slice to any other process on this core, so within
// a step a thread yields only if one of ours may need the core.
template <class Condition>
bool ThreadPool::await(int thread, int own_share, Condition has_news) {
  if (!stalls_.shares_cpu(thread)) prefetch_until(shares_[own_share].ahead, shares_[own_share].ahead_bytes, has_news);
  std::chrono::nanoseconds next_check = kFirstCheck;
  return spin_until(has_news, [&](std::chrono::nanoseconds waited) {
    stalls_.note_cpu(thread);
    if (stalls_.is_crowded()) return std::this_thread::yield();
    if (waited >= next_check) {
      next_check = waited + std::min<std::chrono::nanoseconds>(waited, kLongWait);
      if (thread == 0) stalls_.rescue_workers();
      if (own_share == 1) stalls_.rescue_caller(thread);
    }
    if (waited > kLongWait || !stalls_.has_begun(0) || stalls_.shares_cpu(thread)) std::this_thread::yield();
  });
}

void ThreadPool::dispatch(int num_tasks, std::span<const int> ends, Call call) {
  const int count = num_threads();
  require(ends.empty() || ends.size() == size_t(count), "a share for each thread", ends.size());
  if (count > 1 && num_barriers_++ % kLoopsBetweenHomings == 0) away(0, [&] { nodes.go_home(0); });
  stalls_.note_cpu(0);
  const std::span<const Bytes> ahead = std::exchange(ahead_, {});
  call_ = call;
  num_unfinished_.store(num_tasks, std::memory_order_relaxed);
  num_additions_.store(0, std::memory_order_relaxed);
  for (int share = 0, begin = 0; share < count; ++share) {
    const int end = ends.empty() ? static_cast<int>((int64_t{share + 1} * num_tasks + count - 1) / count) : ends[share];
    const Bytes next = ahead.size() == size_t(count) ? ahead[share] : Bytes();
    shares_[share].ahead.store(reinterpret_cast<uintptr_t>(next.data()), std::memory_order_relaxed);
    shares_[share].ahead_bytes.store(next.size(), std::memory_order_relaxed);
    shares_[share].range.store(range_of(std::exchange(begin, end), end), std::memory_order_release);
  }
  ++num_offers_;
  if (num_sleeping_ > 0 && getpid() == process_) {
    const std::lock_guard lock(workers_->mutex);
    workers_->wake.notify_all();
  }
  const auto has_ended = [&] { return num_unfinished_.load(std::memory_order_acquire) == 0; };
  do {
    const auto has_news = [&, seen = num_offers_.load()] { return has_ended() || num_offers_ != seen; };
    work(0, 0);
    while (!await(0, 0, has_news)) {
    }
  } while (!has_ended());
  if (failed_.load(std::memory_order_relaxed)) {
    failed_ = false;
    std::rethrow_exception(std::exchange(error_, nullptr));
  }
}

int ThreadPool::drain(Share& share, bool from_front, int thread) {
  int num_done = 0;
  for (int task; !stalls_.must_return(thread) && (task = claim(share.range, from_front)) >= 0; ++num_done) {
    if (thread == 0) count_task();
    try {
      call_.function(call_.body, task, thread);
    } catch (...) {
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
  }
  return num_done;
}

void ThreadPool::work(int thread, int own_share) {
  const int count = num_threads();
  int num_done = 0;
  // The caller visits every share, so the others may give up early: with 64 threads, all visiting all would take longer
  // than a decode step's loops do.
  for (int offset = 0, patience = kEmptyShares; offset < count && (patience-- > 0 || thread == 0); ++offset) {
    const int num_taken = drain(shares_[(own_share + offset) % count], offset == 0, thread);
    if (num_taken) patience = kEmptyShares;
    num_done += num_taken;
  }
  const int num_additions = std::min(kMaxAdditions, num_additions_.load(std::memory_order_relaxed));
  for (int i = 0; i < num_additions; ++i) num_done += drain(additions_[(own_share + i) % num_additions], true, thread);
  if (num_done) num_unfinished_.fetch_sub(num_done, std::memory_order_release);
}

void ThreadPool::serve(int thread) {
  std::fesetenv(FE_DFL_ENV);
  for (uint64_t num_turns = 0;; ++num_turns) {
    const uint64_t seen = num_offers_;
    if (stopping_) return;
    const int share = share_of(thread);
    if (share < 0) {
      stalls_.forget_cpu(thread);
      std::unique_lock lock(workers_->mutex);
      workers_->resized.wait(lock, [&] { return stopping_ || share_of(thread) >= 0; });
      continue;
    }
    if (num_turns % kLoopsBetweenHomings == 0) nodes.go_home(thread);
    stalls_.spread_out(thread);
    stalls_.begin(thread);
    work(thread, share);
    stalls_.end(thread);
    stalls_.return_if_due(thread);
    const auto has_offer = [&] { return num_offers_ != seen; };
    if (await(thread, share, has_offer)) continue;
    {
      std::unique_lock lock(workers_->mutex);
      ++num_sleeping_;
      workers_->wake.wait(lock, has_offer);
      --num_sleeping_;
    }
    nodes.go_home(thread);
  }
}

}  // namespace headrace
