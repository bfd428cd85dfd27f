#pragma once

#include "kernels/formats.h"
#include "runtime/checks.h"
#include "runtime/memory.h"

namespace headrace {

// A value [rows, width] as float32, or as activation groups. Float rows are padded to whole groups.
class Buffer {
 public:
  Buffer(int max_rows, int width, Rounding rounding)
      : width(checked_size(width)),
        rounding(rounding),
        grouped(rounding != Rounding::none),
        stride(grouped ? ceil_div(width, kGroupSize) : round_up(width, kGroupSize)),
        memory_(checked_size(max_rows) * row_bytes()) {}

  size_t row_bytes() const { return stride * (grouped ? sizeof(ActivationGroup) : sizeof(float)); }
  uint8_t* bytes(int row) const { return memory_.data() + row * row_bytes(); }
  float* floats(int row) const { return memory_.data<float>() + row * stride; }
  ActivationGroup* groups(int row) const { return memory_.data<ActivationGroup>() + row * stride; }

  const int width;
  const Rounding rounding;
  const bool grouped;
  const size_t stride;

 private:
  Mapping memory_;
};

}  // namespace headrace
