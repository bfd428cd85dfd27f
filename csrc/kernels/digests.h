// Runs every kernel on fixed inputs, so that one instruction set can be compared with another.
#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace headrace {

// A kernel's name and the hash of its result, for each case. A brief run takes milliseconds.
std::vector<std::string> digest_kernels(const Kernels& kernels, bool thorough);

}  // namespace headrace
