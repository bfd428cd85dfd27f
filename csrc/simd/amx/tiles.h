// AMX's instructions. GCC 12's own macros for them do not say which memory they read, so earlier stores could be lost.
// tests/native/twins has the same functions in software.
#pragma once

#include "simd/amx/config.h"

namespace headrace::amx {

HEADRACE_INLINE void configure_tiles(const TileConfig& config) { asm volatile("ldtilecfg %0" ::"m"(config)); }
// After this the operating system need not save the tiles when it switches threads.
HEADRACE_INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int Tile>
HEADRACE_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" ::"i"(Tile));
}
template <int Tile>
HEADRACE_INLINE void load_tile(const void* from, size_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(Tile) : "memory");
}
template <int Tile>
HEADRACE_INLINE void store_tile(void* to, size_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(Tile) : "memory");
}
// Of signed bytes: Sums[row][lane] += Left[row][4 * step + i] * Right[step][4 * lane + i], for each step and i < 4.
template <int Sums, int Left, int Right>
HEADRACE_INLINE void multiply_tiles() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Left), "i"(Right));
}

}  // namespace headrace::amx
