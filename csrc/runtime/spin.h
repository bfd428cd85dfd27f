#pragma once

#include <chrono>

namespace headrace {

// For a few microseconds.
template <class Condition>
bool spin(Condition condition) {
  constexpr int kSpins = 256;
  for (int i = 0; i < kSpins; ++i) {
    if (condition()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  return false;
}

// For about as long as a gap between steps, calling between(time waited) every few microseconds. False if it is then
// time to sleep.
template <class Condition, class Between>
bool spin_until(Condition condition, Between between) {
  if (spin(condition)) return true;
  const auto started = std::chrono::steady_clock::now();
  do {
    const std::chrono::nanoseconds waited = std::chrono::steady_clock::now() - started;
    if (waited > std::chrono::milliseconds(2)) return false;
    between(waited);
  } while (!spin(condition));
  return true;
}

}  // namespace headrace
