#pragma once

#include <cstddef>
#include <cstdint>

namespace headrace {

// Under AddressSanitizer, allocations lie apart between poisoned guards, so that one cannot overflow into the next.
#ifdef HEADRACE_SANITIZE
constexpr bool kGuardsMemory = true;
#else
constexpr bool kGuardsMemory = false;
#endif

constexpr size_t kHugePageBytes = 2 << 20;

// Zeroed memory that the system commits as it is touched, on huge pages where it can, and takes back on destruction.
class Mapping {
 public:
  Mapping() = default;
  explicit Mapping(size_t num_bytes);
  // Of a file, which grows to that size if it is shorter. The caller may close it afterwards.
  Mapping(size_t num_bytes, int file);
  Mapping(Mapping&& other) noexcept;
  Mapping& operator=(Mapping&& other) noexcept;
  ~Mapping();

  template <class T = uint8_t>
  T* data() const {
    return static_cast<T*>(data_);
  }
  size_t num_bytes() const { return num_bytes_; }
  // Gives the whole pages among these bytes back to the system. They stay addressable, with arbitrary contents.
  void discard(size_t offset, size_t num_bytes);

 private:
  void* data_ = nullptr;
  size_t num_bytes_ = 0;
  void* reserved_ = nullptr;  // what was mapped, of which data_ is the aligned part
  size_t reserved_bytes_ = 0;
};

// Working memory that grows with the demand.
class Scratch {
 public:
  ~Scratch();

  // The floats are valid until the next call, which may lose their values.
  float* reserve(size_t num_floats);
  float* data() const { return memory_.data<float>(); }

 private:
  // Under guards, poisons all but the first bytes.
  void open(size_t num_bytes);

  Mapping memory_;
  size_t num_open_bytes_ = 0;
};

}  // namespace headrace
