// All the kernels of an instruction set that extends no other. HEADRACE_ISA names it.
#include "kernels/attention.h"
#include "kernels/logits.h"
#include "kernels/matmul_float.h"
#include "kernels/matmul_formats.h"
#include "kernels/pack.h"
#include "kernels/peaks.h"
#include "kernels/recurrent.h"
#include "kernels/rows.h"
#include "kernels/screen.h"

namespace headrace::HEADRACE_ISA {

Kernels kernels() {
  return {
      .pack_panel = pack_panel,
      .read_row = read_row,
      .multiply_floats = multiply_floats,
      .multiply_groups = multiply_groups,
      .quantize = quantize,
      .norm = norm,
      .activate = activate,
      .add = add,
      .mul = mul,
      .scale = scale,
      .sum = sum,
      .soft_cap = soft_cap,
      .clamped_gate = clamped_gate,
      .rotate_pairs = rotate_pairs,
      .store_key_value = store_key_value,
      .attend_span = attend_span,
      .merge_partials = merge_partials,
      .finish_query = finish_query,
      .convolve = convolve,
      .recurrence = recurrence,
      .maximum = maximum,
      .exponentiate = exponentiate,
      .sum_above = sum_above,
      .count_above = count_above,
      .find_above = find_above,
      .find_contender = find_contender,
      .screen_panel = screen_panel,
      .add_margins = add_margins,
      .spin = spin,
      .read_memory = read_memory,
  };
}

}  // namespace headrace::HEADRACE_ISA
