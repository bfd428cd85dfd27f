#include "runtime/memory.h"

#include <sys/mman.h>

#include <new>
#include <utility>

namespace headrace {

constexpr size_t kHugePageBytes = 2 << 20;

Mapping::Mapping(size_t num_bytes) : num_bytes_(num_bytes) {
  if (num_bytes == 0) return;
  if (num_bytes > SIZE_MAX / 2) throw std::bad_alloc();
  const bool huge = num_bytes >= kHugePageBytes;
  int flags = MAP_PRIVATE | MAP_ANON;
#ifdef MAP_NORESERVE
  flags |= MAP_NORESERVE;
#endif
  reserved_bytes_ = num_bytes + (huge ? kHugePageBytes : 0);
  data_ = reserved_ = mmap(nullptr, reserved_bytes_, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (reserved_ == MAP_FAILED) throw std::bad_alloc();
  if (!huge) return;
  data_ =
      reinterpret_cast<void*>((reinterpret_cast<uintptr_t>(reserved_) + kHugePageBytes - 1) & ~(kHugePageBytes - 1));
#ifdef MADV_HUGEPAGE
  // Whole huge pages only, so that a part-used last one is not committed. Refusal costs only speed.
  madvise(data_, num_bytes & ~(kHugePageBytes - 1), MADV_HUGEPAGE);
#endif
}

Mapping::Mapping(Mapping&& other) noexcept { *this = std::move(other); }

Mapping& Mapping::operator=(Mapping&& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(num_bytes_, other.num_bytes_);
  std::swap(reserved_, other.reserved_);
  std::swap(reserved_bytes_, other.reserved_bytes_);
  return *this;
}

Mapping::~Mapping() {
  if (reserved_) munmap(reserved_, reserved_bytes_);
}

}  // namespace headrace
