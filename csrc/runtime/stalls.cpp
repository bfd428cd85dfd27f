#include "runtime/stalls.h"

#include <time.h>

#include <bitset>
#include <thread>

#include "runtime/affinity.h"

namespace headrace {

// With more threads than processors there is nowhere to go, and looking again at every loop would be costly.
constexpr std::chrono::milliseconds kSpreadingPause{5};
// Beside one busy process, the first swap leaves the caller on a free core. Several in a short time show that none is.
constexpr int kCrowdedSwaps = 7;
constexpr std::chrono::milliseconds kSwapsWindow{60}, kCrowdedPause{400};

Stalls::Stalls(int num_threads) : threads_(num_threads), cpus_(num_threads) {
  for (std::atomic<int>& cpu : cpus_) cpu = -1;
}

void Stalls::begin(int thread) {
  Thread& own = threads_[thread];
  own.handle = pthread_self();
#ifdef __linux__
  clockid_t clock;
  if (pthread_getcpuclockid(own.handle, &clock) == 0) own.clock.store(clock, std::memory_order_relaxed);
#endif
  note_cpu(thread);
  own.state.store(State::begun, std::memory_order_release);
}

// It waits for a move to finish, so that the caller never goes back to its own code with a narrowed mask.
void Stalls::end(int thread) {
  while (true) {
    State seen = State::begun;
    if (threads_[thread].state.compare_exchange_strong(seen, State::away) || seen == State::away) return;
    std::this_thread::yield();
  }
}

void Stalls::note_cpu(int thread) {
  const int cpu = current_cpu();
  if (cpus_[thread].load(std::memory_order_relaxed) != cpu) cpus_[thread].store(cpu, std::memory_order_relaxed);
}

// Where processors are not known they are all -1, and so count as shared.
bool Stalls::shares_cpu(int thread) const { return has_other_on(current_cpu(), thread); }

bool Stalls::has_other_on(int cpu, int thread) const {
  for (int other = 0; other < static_cast<int>(cpus_.size()); ++other) {
    if (other != thread && cpus_[other].load(std::memory_order_relaxed) == cpu) return true;
  }
  return false;
}

void Stalls::spread_out(int thread) {
  if (current_cpu() < 0 || !shares_cpu(thread)) return;
  const auto now = Clock::now();
  if (now < threads_[thread].next_spreading || is_crowded()) return;
  threads_[thread].next_spreading = now + kSpreadingPause;
  std::bitset<kMaxCpus> taken;
  for (const int cpu : cpus_) {
    if (cpu >= 0 && cpu < kMaxCpus) taken.set(cpu);
  }
  std::vector<int> others;
  for (int cpu = 0; cpu < kMaxCpus; ++cpu) {
    if (!taken[cpu]) others.push_back(cpu);
  }
  forget_cpu(thread);
  visit_cpus(pthread_self(), others);
}

// The clock of a thread that is running moves between any two readings. Some sandboxes' clocks move only in ticks, and
// there this thread's own stands still too.
bool Stalls::is_stalled([[maybe_unused]] int thread) const {
#ifdef __linux__
  const auto read = [](clockid_t clock) {
    timespec time{};
    return clock_gettime(clock, &time) == 0 ? time.tv_nsec : -1;
  };
  const clockid_t clock = threads_[thread].clock.load(std::memory_order_relaxed);
  const auto theirs = read(clock), own = read(CLOCK_THREAD_CPUTIME_ID);
  return theirs >= 0 && read(CLOCK_THREAD_CPUTIME_ID) != own && read(clock) == theirs;
#else
  return false;
#endif
}

void Stalls::lend(int thread, int worker) {
  const int here = current_cpu(), there = cpus_[thread].load(std::memory_order_relaxed);
  // If another of our threads is there, that one yields as soon as it waits.
  if (!has_begun(thread) || must_return(worker) || has_other_on(there, thread) || !is_stalled(thread)) return;
  State seen = State::begun;
  if (!threads_[thread].state.compare_exchange_strong(seen, State::being_moved)) return;
  threads_[worker].return_to = there;
  cpus_[thread] = here;
  visit_cpus(threads_[thread].handle, {&here, 1});
  threads_[thread].state = State::begun;
}

void Stalls::rescue_workers() {
  for (int thread = 1; thread < static_cast<int>(threads_.size()); ++thread) lend(thread, thread);
}

void Stalls::rescue_caller(int thread) {
  lend(0, thread);
  if (!must_return(thread)) return;
  Thread& own = threads_[thread];
  const auto now = Clock::now();
  if (now > own.first_swap + kSwapsWindow) {
    own.first_swap = now;
    own.num_swaps = 0;
  }
  if (++own.num_swaps == kCrowdedSwaps) crowded_until_ = now + kCrowdedPause;
  return_if_due(thread);
}

void Stalls::return_if_due(int thread) {
  if (!must_return(thread)) return;
  const int cpu = threads_[thread].return_to.exchange(-1);
  cpus_[thread] = cpu;
  visit_cpus(pthread_self(), {&cpu, 1});
}

}  // namespace headrace
