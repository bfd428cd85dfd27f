#include "runtime/exchange.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <new>
#include <system_error>

#include "runtime/spin.h"

namespace headrace {

constexpr int kMaxMembers = 4096;

Exchange::Exchange(int size, int index) : size(size), index(index) {
  if (size > kMaxMembers || index < 0 || index >= size) throw std::invalid_argument("no such member of an exchange");
  num_bytes_.resize(size);
}

// The file is a post for each member, and then two slots for each. A member posts round r + 1 only after it has read
// round r, so whoever has passed round r + 1 may write over round r.
struct alignas(128) SharedExchange::Post {
  std::atomic<uint64_t> num_rounds;
  uint64_t num_bytes[2];
};

size_t SharedExchange::mapped_bytes() const { return size * (sizeof(Post) + 2 * kSlotBytes); }

SharedExchange::SharedExchange(int size, int index, int file) : Exchange(size, index) {
  if (ftruncate(file, mapped_bytes()) != 0) throw std::system_error(errno, std::generic_category(), "shared memory");
  void* mapped = mmap(nullptr, mapped_bytes(), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  memory_ = static_cast<uint8_t*>(mapped);
}

SharedExchange::~SharedExchange() { munmap(memory_, mapped_bytes()); }

uint8_t* SharedExchange::slot(int member) const {
  return memory_ + size * sizeof(Post) + (2 * member + round_ % 2) * kSlotBytes;
}

void SharedExchange::meet() {
  using namespace std::chrono_literals;
  Post* posts = reinterpret_cast<Post*>(memory_);
  posts[index].num_bytes[round_ % 2] = num_bytes_[index];
  posts[index].num_rounds.store(round_ + 1, std::memory_order_release);
  for (int member = 0; member < size; ++member) {
    const auto has_posted = [&] { return posts[member].num_rounds.load(std::memory_order_acquire) > round_; };
    // A pipeline's stage may wait for seconds. It oversleeps by about a hundredth.
    if (!spin_until(has_posted)) {
      for (auto nap = 20'000ns; !has_posted(); nap = std::min<std::chrono::nanoseconds>(nap + nap / 100, 5ms))
        std::this_thread::sleep_for(nap);
    }
    if (posts[member].num_bytes[round_ % 2] != num_bytes_[member]) throw std::logic_error("the ranks are out of step");
  }
}

void CarriedExchange::meet() {
  std::vector<std::span<uint8_t>> slots;
  for (int member = 0; member < size; ++member) slots.emplace_back(slot(member), num_bytes_[member]);
  carry_(slots);
}

}  // namespace headrace
