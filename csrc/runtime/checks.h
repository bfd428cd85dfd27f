// Everything from Python passes one of these before it can become an address.
#pragma once

#include <span>
#include <sstream>
#include <stdexcept>
#include <string>

namespace headrace {

[[noreturn]] inline void refuse(const std::string& expectation) {
  throw std::invalid_argument("the CPU back end expects " + expectation);
}

inline void require(bool condition, const char* expectation) {
  if (!condition) refuse(expectation);
}

template <class Value>
void require(bool condition, const char* expectation, const Value& given) {
  if (condition) return;
  std::ostringstream message;
  message << expectation << ", not " << given;
  refuse(message.str());
}

// `what` is in the plural.
inline int checked_range(int value, int least, int most, const char* what) {
  if (value >= least && value <= most) return value;
  refuse(what + (" from " + std::to_string(least)) + " to " + std::to_string(most) + ", not " + std::to_string(value));
}

inline void check_indices(std::span<const int> indices, int count, const char* what) {
  for (const int index : indices) checked_range(index, 0, count - 1, what);
}

// Keeps every product of two sizes far from overflow.
constexpr int kMaxSize = 1 << 24;
inline int checked_size(int size) { return checked_range(size, 1, kMaxSize, "sizes"); }

}  // namespace headrace
