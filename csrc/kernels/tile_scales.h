// The two places from which an integer product gets each part's scale and Header::middle.
#pragma once

#include "kernels/scaled.h"

namespace headrace::HEADRACE_ISA {

// Straight from the panel, whose spans must be a power of two.
template <class Scale, Offsets Kind>
struct StoredScales {
  static constexpr bool kHasOffsets = Kind != Offsets::none;
  static constexpr bool kMayHaveBlocks = sizeof(Scale) == 1;

  Header<Scale> header;
  size_t stride;
  int shift;  // from a part to its span

  StoredScales(Panels matrix, int unit, float*)
      : header(matrix),
        stride(panel_bytes(matrix.format, matrix.num_inputs)),
        shift(__builtin_ctz(matrix.format.span / unit)) {}

  void prepare(int, int) const {}
  HEADRACE_INLINE Floats scale(int, int panel, size_t part) const {
    return header.after(panel * stride).scale(span_of(part));
  }
  template <int Bits>
  HEADRACE_INLINE Floats middle(int, int panel, size_t part, Floats scale) const {
    return header.after(panel * stride).template middle<Kind>(span_of(part), scale, 1 << (Bits - 1));
  }
  HEADRACE_INLINE size_t span_of(size_t part) const { return sizeof(Scale) == 1 ? part : part >> shift; }
};

// From a float32 copy, [stream][scales, middles][part][16]. This takes any format.
template <bool HasOffsets = true>
struct ExpandedScales {
  static constexpr bool kHasOffsets = HasOffsets;
  static constexpr bool kMayHaveBlocks = true;

  Panels matrix;
  int unit;
  float* copy;
  size_t plane;

  ExpandedScales(Panels matrix, int unit, float* scratch)
      : matrix(matrix),
        unit(unit),
        copy(scratch),
        plane(size_t(round_up(matrix.num_inputs, kGroupSize)) / unit * kLanes) {}

  void prepare(int stream, int panel) const {
    expand_header(panel_of(matrix, panel), unit, copy + 2 * stream * plane,
                  HasOffsets ? copy + (2 * stream + 1) * plane : nullptr);
  }
  HEADRACE_INLINE Floats scale(int stream, int, size_t part) const {
    return load(copy + 2 * stream * plane + part * kLanes);
  }
  template <int Bits>
  HEADRACE_INLINE Floats middle(int stream, int, size_t part, Floats) const {
    return load(copy + (2 * stream + 1) * plane + part * kLanes);
  }
};

}  // namespace headrace::HEADRACE_ISA
