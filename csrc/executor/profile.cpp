#include "executor/profile.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <numeric>

namespace headrace {

constexpr int kRepeats = 12;  // of which the best counts: other work on the machine only ever slows one
constexpr int kSharesPerThread = 8;
constexpr size_t kMaxMemoryBytes = size_t{1} << 32;
constexpr int kSpinRounds = 200'000;

Work measure_peaks(Runtime& runtime, size_t memory_bytes) {
  require(memory_bytes > 0 && memory_bytes <= kMaxMemoryBytes, "1 to 2^32 bytes to measure with", memory_bytes);
  const Runtime::Entry entry(runtime);
  const int num_tasks = kSharesPerThread * runtime.pool.num_threads();
  const auto best_rate = [&](const auto& amount_of_task) {
    double best = 0;
    std::vector<double> amounts(num_tasks);
    for (int repeat = 0; repeat < kRepeats; ++repeat) {
      const auto started = std::chrono::steady_clock::now();
      runtime.pool.run(num_tasks, [&](int task, int) { amounts[task] = amount_of_task(task); });
      const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - started;
      best = std::max(best, std::accumulate(amounts.begin(), amounts.end(), 0.0) / seconds.count());
    }
    return best;
  };

  Work peaks{.seconds = 1};
  const Mapping memory(memory_bytes);
  const size_t task_bytes = memory_bytes / num_tasks;
  runtime.pool.run(num_tasks, [&](int task, int) { std::memset(memory.data() + task * task_bytes, 1, task_bytes); });
  peaks.bytes = best_rate([&](int task) {
    runtime.kernels.read_memory(memory.data() + task * task_bytes, task_bytes);
    return double(task_bytes);
  });
  const std::vector<float> seeds(2 * kLanes, 0.5f);
  constexpr Number kKinds[] = {Number::float32, Number::int8, Number::int4};
  for (size_t kind = 0; kind < peaks.products.size(); ++kind) {
    peaks.products[kind] = best_rate([&](int) {
      float result = 0;
      return runtime.kernels.spin(kKinds[kind], seeds.data(), kSpinRounds, &result);
    });
  }
  return peaks;
}

bool multiplies_bytes_at_full_rate(const Kernels& kernels) {
  constexpr int kRounds = 2000;  // some ten microseconds
  const std::vector<float> seeds(2 * kLanes, 0.5f);
  const auto rate = [&](Number number) {
    float result = 0;
    const auto started = std::chrono::steady_clock::now();
    const double count = kernels.spin(number, seeds.data(), kRounds, &result);
    return count / std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
  };
  double bytes = 0, narrow = 0;
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    bytes = std::max(bytes, rate(Number::int8));
    narrow = std::max(narrow, rate(Number::int4));
  }
  return bytes > 0.8 * narrow;
}

}  // namespace headrace
