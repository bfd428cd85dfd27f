#pragma once

#include <cstddef>
#include <cstdint>

namespace headrace {

// Zeroed memory that the system commits as it is touched, on huge pages where it can, and takes back on destruction.
class Mapping {
 public:
  Mapping() = default;
  explicit Mapping(size_t num_bytes);
  Mapping(Mapping&& other) noexcept;
  Mapping& operator=(Mapping&& other) noexcept;
  ~Mapping();

  template <class T = uint8_t>
  T* data() const {
    return static_cast<T*>(data_);
  }
  size_t num_bytes() const { return num_bytes_; }

 private:
  void* data_ = nullptr;
  size_t num_bytes_ = 0;
  void* reserved_ = nullptr;  // what was mapped, of which data_ is the aligned part
  size_t reserved_bytes_ = 0;
};

}  // namespace headrace
