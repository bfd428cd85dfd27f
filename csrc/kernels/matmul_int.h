// Chooses how to cover an integer product.
#pragma once

#include "kernels/integer_product.h"

// A vector layer names the header that defines run_product for its matrix unit, if it has one.
#ifdef HEADRACE_MATRIX_UNIT
#include HEADRACE_MATRIX_UNIT
#else
#include "kernels/integer_sweep.h"
#include "kernels/integer_tile.h"

namespace headrace::HEADRACE_ISA {

template <class Levels, int Parts, class Scales>
inline void run_product(const IntegerProduct<Levels, Parts, Scales>& product, int num_rows, int num_panels) {
  // Tiles read several streams of memory, which is all that counts for a few rows.
  if (num_rows <= kIntegerTileRows) {
    const IntegerTile<Levels, Parts, Scales> tile{product};
    return run_streams<kIntegerTileVectors, kIntegerTileRows>(tile, num_rows, num_panels);
  }
  const IntegerSweep<Levels, Parts, Scales> sweep{product};
  // With 32 registers, 16 of them hold a group of two panels.
  const int spacing = kHasManyRegisters ? num_panels / 2 : 0;
  if constexpr (kHasManyRegisters) {
    for (int panel = 0; panel < spacing; ++panel) sweep.template run_panels<2>(num_rows, panel, spacing);
  }
  for (int panel = 2 * spacing; panel < num_panels; ++panel) sweep.template run_panels<1>(num_rows, panel, 0);
}

}  // namespace headrace::HEADRACE_ISA
#endif
