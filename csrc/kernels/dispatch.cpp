#include "kernels/dispatch.h"

#include <stdexcept>
#include <utility>

namespace headrace {

namespace portable {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}

static std::vector<std::pair<std::string, const Kernels*>> usable_kernels() {
  std::vector<std::pair<std::string, const Kernels*>> usable;
#ifdef __x86_64__
  // Every processor with AVX2 and FMA has F16C, which older compilers cannot ask about.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef HEADRACE_EMULATE_AVX512
  const bool has_avx512 = true;
#else
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vnni");
#endif
  if (has_avx2 && has_avx512) usable.emplace_back("avx512", &avx512::kKernels);
  if (has_avx2) usable.emplace_back("avx2", &avx2::kKernels);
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
