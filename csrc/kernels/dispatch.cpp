#include "kernels/dispatch.h"

#include <stdexcept>
#include <utility>

// HAS(feature) asks whether the processor and the operating system allow a feature.
#if defined(__x86_64__)
#include <cpuid.h>
#define HAS(feature) __builtin_cpu_supports(#feature)

// Older compilers do not know this feature by name.
[[maybe_unused]] static bool has_avx_vnni() {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 4 & 1);
}
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#define HAS(feature) (getauxval(AT_HWCAP) & HWCAP_##feature)
#elif defined(__aarch64__) && defined(__APPLE__)
#define HAS(feature) HAS_##feature
#define HAS_ASIMDDP true
#else
#define HAS(feature) false
#endif

namespace headrace {

// The build writes instruction_sets.inc, with a line for each row of simd/instruction_sets.cmake that it compiled.
#define HEADRACE_INSTRUCTION_SET(isa, is_usable) \
  namespace isa {                                \
  extern const Kernels kKernels;                 \
  }
#include "instruction_sets.inc"
#undef HEADRACE_INSTRUCTION_SET

static std::vector<std::pair<std::string, const Kernels*>> usable_kernels() {
  std::vector<std::pair<std::string, const Kernels*>> usable;
#define HEADRACE_INSTRUCTION_SET(isa, is_usable) \
  if (is_usable) usable.emplace_back(#isa, &isa::kKernels);
#include "instruction_sets.inc"
#undef HEADRACE_INSTRUCTION_SET
  return usable;
}

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const auto& [name, kernels] : usable_kernels()) names.push_back(name);
  return names;
}

const Kernels& kernels_for(const std::string& isa) {
  for (const auto& [name, kernels] : usable_kernels()) {
    if (name == isa) return *kernels;
  }
  throw std::invalid_argument("unsupported instruction set " + isa);
}

}  // namespace headrace
