// Asks whether the processor and the operating system allow a feature, in the terms of simd/instruction_sets.cmake.
#pragma once

#if defined(__x86_64__)
#include <cpuid.h>
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

#define HAS(feature) __builtin_cpu_supports(#feature)

// Older compilers do not know these features by name.
inline bool has_avx_vnni() {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 4 & 1);
}

// Linux ends a process that uses the tiles without having asked for room to save them. One request serves all threads.
inline bool may_use_amx() {
#ifdef __linux__
  constexpr unsigned kTilesAndInt8 = 3 << 24;
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kTilesAndInt8) == kTilesAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

inline bool has_dot_products() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
inline bool has_i8mm() { return getauxval(AT_HWCAP2) >> 13 & 1; }  // older headers lack HWCAP2_I8MM

#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>

inline bool has_dot_products() { return true; }
inline bool has_i8mm() {
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname("hw.optional.arm.FEAT_I8MM", &value, &size, nullptr, 0) == 0 && value;
}

#else
inline bool has_dot_products() { return false; }
inline bool has_i8mm() { return false; }
#endif
