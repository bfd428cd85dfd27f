#pragma once

#include <chrono>
#include <thread>

namespace headrace {

// Spins briefly, then offers the core to whoever is runnable: it may be the one that we wait for.
template <class Condition>
bool spin_briefly(Condition condition) {
  constexpr int kSpinsBeforeYield = 256;
  for (int i = 0; i < kSpinsBeforeYield; ++i) {
    if (condition()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  std::this_thread::yield();
  return false;
}

// For about as long as a gap between steps. False if it is then time to sleep.
template <class Condition>
bool spin_until(Condition condition) {
  if (spin_briefly(condition)) return true;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(2);
  while (std::chrono::steady_clock::now() < deadline) {
    if (spin_briefly(condition)) return true;
  }
  return false;
}

}  // namespace headrace
