// Prints one instruction set's digests. Built apart from Python, so that it can be cross-compiled or emulated.
#include <cstdio>

#include "kernels/digests.cpp"
#include "weights/records.cpp"

namespace headrace::HEADRACE_ISA {
Kernels kernels();
}

int main() {
  for (const auto& line : digest_kernels(headrace::HEADRACE_ISA::kernels(), true)) std::puts(line.c_str());
}
