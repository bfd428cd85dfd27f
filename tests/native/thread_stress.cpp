// Works the thread pool and the exchanges hard, for ThreadSanitizer. All the data that tasks share is plain memory, so
// any ordering that the runtime fails to give is a reported race.
#include <dlfcn.h>
#include <sched.h>

#include <barrier>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <stdexcept>

#include "runtime/affinity.h"
#include "runtime/exchange.h"

namespace headrace {
namespace {

void expect(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "expected %s\n", what);
  std::_Exit(1);
}

// Long enough for whoever waits to stop spinning and sleep.
void dawdle() { std::this_thread::sleep_for(std::chrono::milliseconds(4)); }

template <class Body>
void on_threads(int count, Body body) {
  std::vector<std::thread> threads;
  for (int i = 0; i < count; ++i) threads.emplace_back(body, i);
  for (std::thread& thread : threads) thread.join();
}

// Each loop reads what another task of the loop before wrote. Returns the tasks that workers ran.
int run_loops(int num_threads, int num_loops) {
  constexpr int kMaxTasks = 40;
  ThreadPool pool(num_threads);
  std::minstd_rand random(num_threads);
  std::vector<int> before(kMaxTasks), after(kMaxTasks), by_thread(num_threads);
  int num_run = 0;
  for (int loop = 0, num_before = 0; loop < num_loops; ++loop) {
    const int num_tasks = random() % kMaxTasks, failing = loop % 7 ? -1 : random() % kMaxTasks;
    bool threw = false;
    std::ranges::fill(after, -1);
    try {
      pool.run(num_tasks, [&](int task, int thread) {
        expect(after[task] == -1, "each task to run once");
        expect(!num_before || before[(task + 1) % num_before] == loop - 1, "the loop before to have ended");
        after[task] = loop;
        ++by_thread[thread];
        if (task % 8 == 0) std::this_thread::yield();  // so that workers get tasks on few cores too
        if (failing >= 0 && task >= failing) throw std::runtime_error("a task fails");
      });
    } catch (const std::runtime_error&) {
      threw = true;
    }
    expect(threw == (failing >= 0 && failing < num_tasks), "the caller to get a task's exception");
    const auto num_done = static_cast<int>(std::ranges::count(after, loop));
    expect(threw || num_done == num_tasks, "every task to run");
    num_run += num_before = num_done;
    before.swap(after);
    if (loop % 100 == 99) dawdle();
  }
  return num_run - by_thread[0];
}

int num_allowed_cpus() {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return 0;
}

// As a fused attention does: the last of a group's tasks adds more, which read what the whole group wrote. The shares
// are uneven, and the count of threads changes between loops.
void run_growing_loops(int max_threads, int num_loops) {
  constexpr int kGroups = 5, kGroupTasks = 6, kTasks = kGroups * kGroupTasks;
  ThreadPool pool(max_threads, {{{0}, max_threads / 2}, {{1, 1 << 20}, max_threads - max_threads / 2}});
  std::minstd_rand random(max_threads);
  const int num_cpus = num_allowed_cpus();
  for (int loop = 0; loop < num_loops; ++loop) {
    if (loop % 5 == 0) pool.set_num_threads(1 + random() % max_threads);
    std::vector<int> ends(pool.num_threads(), kTasks), runs(2 * kTasks);
    for (size_t share = 1; share < ends.size(); ++share) ends[share] = random() % kTasks;
    std::ranges::sort(ends);
    const std::vector<uint8_t> weights(4096);
    const std::vector<ThreadPool::Bytes> ahead(ends.size(), weights);
    pool.read_ahead(ahead);
    std::atomic<int> num_done[kGroups] = {};
    pool.enter();
    pool.run_shares(ends, [&](int task, int) {
      // To the others this looks like a lost core, so they move the thread.
      if (task == loop % (4 * kTasks)) std::this_thread::sleep_for(std::chrono::microseconds(200));
      const int first = task % kTasks / kGroupTasks * kGroupTasks;
      if (task % 4 == 0) std::this_thread::yield();
      for (int i = first; task >= kTasks && i < first + kGroupTasks; ++i) expect(runs[i] == 1, "its group to be done");
      ++runs[task];
      if (task < kTasks && ++num_done[task / kGroupTasks] == kGroupTasks)
        pool.add_tasks(kTasks + first, kTasks + first + kGroupTasks);
    });
    pool.leave();
    expect(num_allowed_cpus() == num_cpus, "the caller to have its mask back");
    expect(std::ranges::count(runs, 1) == 2 * kTasks, "every task and every added one to run once");
    if (loop % 100 == 99) dawdle();
  }
}

const pthread_t main_thread = pthread_self();
std::atomic<bool> main_is_moving{false};

// A pool's first loop sends its caller home. To the worker, that move looks like a lost core.
void send_callers_home(int num_pools) {
  for (int count = 0; count < num_pools; ++count) {
    ThreadPool pool(2, {{{current_cpu() == 0}, 2}});
    std::this_thread::sleep_for(std::chrono::microseconds(200));
    pool.enter();
    pool.run(2, [](int, int) {});
    pool.leave();
  }
}

// Shares are uneven or empty, and a few are too large for one round.
void gather(Exchange& exchange, int num_gathers) {
  ThreadPool pool(2);
  std::minstd_rand random(exchange.size);  // alike in all members
  for (int round = 0; round < num_gathers; ++round) {
    const size_t item_bytes = round % 50 == 49 ? Exchange::kSlotBytes / 3 : 1 + random() % 9000;
    std::vector<Exchange::Share> shares;
    std::vector<std::vector<uint8_t>> taken;
    for (int member = 0; member < exchange.size; ++member) {
      shares.push_back({static_cast<int>(random() % 9), item_bytes});
      taken.emplace_back(shares.back().num_items * item_bytes);
    }
    const auto byte_of = [&](int member, int item) { return uint8_t(1 + (round + 9 * member + item) % 255); };
    if (round % 40 == exchange.index) dawdle();
    exchange.all_gather(
        pool, [&](int member) { return shares[member]; },
        [&](int item, uint8_t* to) { std::memset(to, byte_of(exchange.index, item), item_bytes); },
        [&](int member, int item, const uint8_t* from) {
          std::memcpy(&taken[member][item * item_bytes], from, item_bytes);
        });
    for (int member = 0; member < exchange.size; ++member) {
      for (int item = 0; item < shares[member].num_items; ++item) {
        const uint8_t* bytes = &taken[member][item * item_bytes];
        expect(bytes[0] == byte_of(member, item) && bytes[item_bytes - 1] == bytes[0], "each member's items");
      }
    }
  }
}

void gather_in_shared_memory(int size, int num_gathers) {
  std::FILE* file = std::tmpfile();
  expect(file, "a temporary file");
  const SharedExchange first(size, 0, fileno(file));
  std::fclose(file);
  on_threads(size, [&](int index) {
    SharedExchange exchange(first, index);
    gather(exchange, num_gathers);
  });
}

void gather_by_carrying(int size, int num_gathers) {
  std::barrier all(size);
  std::vector<std::span<uint8_t>> sent(size);
  on_threads(size, [&](int index) {
    CarriedExchange exchange(size, index, [&](const std::vector<std::span<uint8_t>>& slots, const auto&) {
      sent[index] = slots[index];
      all.arrive_and_wait();
      for (int member = 0; member < size; ++member) {
        if (member != index) std::ranges::copy(sent[member], slots[member].begin());
      }
      all.arrive_and_wait();
    });
    gather(exchange, num_gathers);
  });
}

}  // namespace
}  // namespace headrace

#ifdef __linux__
// If two moves of one thread overlapped, one would take the other's narrowed mask for the thread's own and restore
// that.
extern "C" int pthread_setaffinity_np(pthread_t thread, size_t size, const cpu_set_t* mask) noexcept {
  using namespace headrace;
  static const auto set = reinterpret_cast<decltype(&pthread_setaffinity_np)>(dlsym(RTLD_NEXT, __func__));
  if (thread == main_thread) expect(!main_is_moving, "nobody to move a thread that is moving itself");
  if (thread == main_thread && thread == pthread_self()) {
    main_is_moving = true;
    std::this_thread::sleep_for(std::chrono::microseconds(300));
    main_is_moving = false;
  }
  return set(thread, size, mask);
}
#endif

// An argument multiplies the work.
int main(int argc, char** argv) {
  using namespace headrace;
  const int scale = argc > 1 ? std::atoi(argv[1]) : 1;
  int num_by_workers = 0;
  for (const int num_threads : {1, 2, 3, 9}) num_by_workers += run_loops(num_threads, 1000 * scale);
  for (int num_loops = 0; num_loops < 60; ++num_loops) run_loops(4, num_loops % 3);  // pools that stop as they start
  for (const int num_threads : {1, 2, 3, 9}) run_growing_loops(num_threads, 500 * scale);
  send_callers_home(100 * scale);
  expect(num_by_workers > 0, "workers to run some tasks");
  for (const int size : {1, 2, 3}) gather_in_shared_memory(size, 150 * scale);
  gather_by_carrying(3, 50 * scale);
  std::printf("no race in %d tasks on workers and %d gathers\n", num_by_workers, 500 * scale);
}
