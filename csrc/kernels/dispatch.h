// Chooses an instruction set at run time.
#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace headrace {

// Those that this build has and this processor runs, the fastest first.
std::vector<std::string> supported_isas();
const Kernels& kernels_for(const std::string& isa);

}  // namespace headrace
