#include "kernels/dispatch.h"

#include <stdexcept>
#include <utility>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace headrace {

#define HEADRACE_DECLARE(isa)    \
  namespace isa {                \
  extern const Kernels kKernels; \
  }
HEADRACE_DECLARE(portable)
HEADRACE_DECLARE(avx2)
HEADRACE_DECLARE(avxvnni)
HEADRACE_DECLARE(avx512)
HEADRACE_DECLARE(neon)

static std::vector<std::pair<std::string, const Kernels*>> usable_kernels() {
  std::vector<std::pair<std::string, const Kernels*>> usable;
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA has F16C. Older compilers cannot ask about that, or about AVX-VNNI.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#ifdef HEADRACE_HAS_AVX512
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vnni"))
      usable.emplace_back("avx512", &avx512::kKernels);
#endif
#ifdef HEADRACE_HAS_AVXVNNI
    if (unsigned a, b, c, d; __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1)
      usable.emplace_back("avxvnni", &avxvnni::kKernels);
#endif
    usable.emplace_back("avx2", &avx2::kKernels);
  }
#elif defined(__aarch64__) && defined(__APPLE__)
  usable.emplace_back("neon", &neon::kKernels);
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) usable.emplace_back("neon", &neon::kKernels);
#endif
  usable.emplace_back("portable", &portable::kKernels);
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
