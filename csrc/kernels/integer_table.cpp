// The kernels of an instruction set that differs from another, HEADRACE_BASE, only in how it multiplies integers.
#include "kernels/matmul_formats.h"
#include "kernels/peaks.h"

namespace headrace::HEADRACE_BASE {
Kernels kernels();
}

namespace headrace::HEADRACE_ISA {

Kernels kernels() {
  static const Kernels base = HEADRACE_BASE::kernels();
  Kernels table = base;
#ifdef HEADRACE_MATRIX_UNIT
  table.multiply_groups = [](Panels matrix, const ActivationGroup* x, int num_rows, float* out, size_t out_stride,
                             float* scratch) {
    (num_rows < kMatrixUnitRows ? base.multiply_groups : multiply_groups)(matrix, x, num_rows, out, out_stride,
                                                                          scratch);
  };
  table.spin = [](Number number, const float* seeds, int num_rounds, float* result) {
    return is_integer(number) ? spin_matrix_unit(num_rounds, result) : base.spin(number, seeds, num_rounds, result);
  };
#else
  table.multiply_groups = multiply_groups;
  table.spin = spin;
#endif
  return table;
}

}  // namespace headrace::HEADRACE_ISA
