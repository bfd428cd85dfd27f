#include "kernels/dispatch.h"

#include <stdexcept>
#include <utility>

#include "kernels/processor.h"

namespace headrace {

// The build writes instruction_sets.inc, with a line for each row of simd/instruction_sets.cmake that it compiled.
#define HEADRACE_INSTRUCTION_SET(isa, is_usable) \
  namespace isa {                                \
  Kernels kernels();                             \
  }
#include "instruction_sets.inc"
#undef HEADRACE_INSTRUCTION_SET

static const auto& usable_kernels() {
  static const auto usable = [] {
    std::vector<std::pair<std::string, Kernels>> found;
#define HEADRACE_INSTRUCTION_SET(isa, is_usable) \
  if (is_usable) found.emplace_back(#isa, isa::kernels());
#include "instruction_sets.inc"
#undef HEADRACE_INSTRUCTION_SET
    return found;
  }();
  return usable;
}

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const auto& [name, kernels] : usable_kernels()) names.push_back(name);
  return names;
}

const Kernels& kernels_for(const std::string& isa) {
  for (const auto& [name, kernels] : usable_kernels()) {
    if (name == isa) return kernels;
  }
  throw std::invalid_argument("unsupported instruction set " + isa);
}

}  // namespace headrace
