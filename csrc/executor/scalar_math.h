// Double-precision functions from the basic operations alone: the C library's round differently from system to system.
#pragma once

#include <cmath>
#include <numbers>
#include <utility>

namespace headrace {

// 2 * atanh(z), for |z| <= 1/3.
inline double twice_atanh(double z) {
  double series = 0;
  for (int n = 33; n >= 1; n -= 2) series = series * z * z + 1.0 / n;
  return 2 * z * series;
}

// For finite x > 0.
inline double logarithm(double x) {
  int exponent;
  const double mantissa = 2 * std::frexp(x, &exponent);
  return (exponent - 1) * std::numbers::ln2 + twice_atanh((mantissa - 1) / (mantissa + 1));
}

// NaN stays NaN.
inline double exponential(double x) {
  if (!(std::abs(x) < 700)) return x < 0 ? 0 : x * HUGE_VAL;
  const double power = std::floor(x / std::numbers::ln2 + 0.5), r = x - power * std::numbers::ln2;
  double series = 1;
  for (int n = 10; n >= 1; --n) series = 1 + series * (r * (1.0 / n));
  return std::ldexp(series, static_cast<int>(power));
}

// log(1 + exp(x))
inline double softplus(double x) {
  const double small = exponential(-std::abs(x));
  return (x > 0 ? x : 0) + twice_atanh(small / (2 + small));
}

// -log(1 - u), for u in (0, 1), without cancellation near 0.
inline double exponential_from_uniform(double u) { return u < 0.5 ? twice_atanh(u / (2 - u)) : -logarithm(1 - u); }

// Within 1e-9 for |angle| < 2^24, which is far below the float32 that the results are rounded to.
inline std::pair<double, double> cosine_and_sine(double angle) {
  const double quarters = std::floor(angle * (2 / std::numbers::pi) + 0.5);
  const double r = angle - quarters * 0x1.921fb54p0 - quarters * 0x1.10b4611a62633p-30;
  double cosine = 1, sine = 1;
  for (int n = 14; n >= 2; n -= 2) {
    cosine = 1 - cosine * (r * r * (1.0 / (n * (n - 1))));
    sine = 1 - sine * (r * r * (1.0 / (n * (n + 1))));
  }
  sine *= r;
  switch (static_cast<long long>(quarters) & 3) {
    case 0:
      return {cosine, sine};
    case 1:
      return {-sine, cosine};
    case 2:
      return {-cosine, -sine};
    default:
      return {sine, -cosine};
  }
}

}  // namespace headrace
