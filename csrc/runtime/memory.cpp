#include "runtime/memory.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <new>
#include <system_error>
#include <utility>

#ifdef HEADRACE_SANITIZE
#include <sanitizer/asan_interface.h>
#endif

namespace headrace {
namespace {

constexpr size_t kGuardBytes = kGuardsMemory ? 64 << 10 : 0;

// Whether AddressSanitizer reports an access to [begin, end).
void set_poisoned([[maybe_unused]] bool poisoned, [[maybe_unused]] uint8_t* begin, [[maybe_unused]] uint8_t* end) {
#ifdef HEADRACE_SANITIZE
  (poisoned ? __asan_poison_memory_region : __asan_unpoison_memory_region)(begin, end - begin);
#endif
}

void* map(size_t num_bytes, int flags, int file) {
  void* mapped = mmap(nullptr, num_bytes, PROT_READ | PROT_WRITE, flags, file, 0);
  if (mapped != MAP_FAILED) return mapped;
  if (file < 0 || errno == ENOMEM) throw std::bad_alloc();
  throw std::system_error(errno, std::generic_category(), "shared memory");
}

}  // namespace

Mapping::Mapping(size_t num_bytes) : num_bytes_(num_bytes) {
  if (num_bytes == 0) return;
  if (num_bytes > SIZE_MAX / 2) throw std::bad_alloc();
  const bool huge = num_bytes >= kHugePageBytes;
  int flags = MAP_PRIVATE | MAP_ANON;
#ifdef MAP_NORESERVE
  flags |= MAP_NORESERVE;
#endif
  reserved_bytes_ = num_bytes + 2 * kGuardBytes + (huge ? kHugePageBytes : 0);
  reserved_ = map(reserved_bytes_, flags, -1);
  uint8_t *const first = static_cast<uint8_t*>(reserved_), *start = first + kGuardBytes;
  if (huge) start += -reinterpret_cast<uintptr_t>(start) % kHugePageBytes;
  data_ = start;
  set_poisoned(true, first, start);
  set_poisoned(true, start + num_bytes, first + reserved_bytes_);
#ifdef MADV_HUGEPAGE
  // Whole huge pages only, so that a part-used last one is not committed. Refusal costs only speed.
  if (huge) madvise(data_, num_bytes & ~(kHugePageBytes - 1), MADV_HUGEPAGE);
#endif
}

Mapping::Mapping(size_t num_bytes, int file) : num_bytes_(num_bytes), reserved_bytes_(num_bytes) {
  // It never shrinks: another process would fault on the pages that it has mapped.
  struct stat state;
  if (fstat(file, &state) != 0 || (size_t(state.st_size) < num_bytes && ftruncate(file, num_bytes) != 0))
    throw std::system_error(errno, std::generic_category(), "shared memory");
  data_ = reserved_ = map(num_bytes, MAP_SHARED, file);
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
  if (!reserved_) return;
  auto* first = static_cast<uint8_t*>(reserved_);
  set_poisoned(false, first, data());
  set_poisoned(false, data() + num_bytes_, first + reserved_bytes_);
  munmap(reserved_, reserved_bytes_);
}

void Mapping::discard(size_t offset, size_t num_bytes) {
  const size_t page_bytes = sysconf(_SC_PAGESIZE);
  const size_t first = (offset + page_bytes - 1) / page_bytes * page_bytes;
  const size_t end = (offset + num_bytes) / page_bytes * page_bytes;
  if (first >= end) return;
#ifdef MADV_NOHUGEPAGE
  // Otherwise the system would in time make huge pages of what is left, and so commit the gaps again.
  madvise(data_, num_bytes_, MADV_NOHUGEPAGE);
#endif
  madvise(data() + first, end - first, MADV_DONTNEED);
}

// The system may hand these addresses out again.
Scratch::~Scratch() { open(memory_.num_bytes()); }

float* Scratch::reserve(size_t num_floats) {
  const size_t num_bytes = num_floats * sizeof(float);
  if (memory_.num_bytes() < num_bytes) {
    open(memory_.num_bytes());
    memory_ = Mapping(2 * num_bytes);
    num_open_bytes_ = memory_.num_bytes();
  }
  open(num_bytes);
  return data();
}

void Scratch::open(size_t num_bytes) {
  if (!kGuardsMemory) return;
  const size_t before = std::exchange(num_open_bytes_, num_bytes);
  set_poisoned(num_bytes < before, memory_.data() + std::min(before, num_bytes),
               memory_.data() + std::max(before, num_bytes));
}

}  // namespace headrace
