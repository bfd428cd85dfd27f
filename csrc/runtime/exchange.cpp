#include "runtime/exchange.h"

#include <stdexcept>
#include <thread>

#include "runtime/spin.h"

namespace headrace {

constexpr int kMaxMembers = 4096;

Exchange::Exchange(int size, int index)
    : size(checked_range(size, 1, kMaxMembers, "exchanges of sizes")),
      index(checked_range(index, 0, size - 1, "members of an exchange")),
      num_bytes_(size) {}

// The file is a post for each member, and then two slots for each. A member posts round r + 1 only after it has read
// round r, so whoever has passed round r + 1 may write over round r.
struct alignas(128) SharedExchange::Post {
  std::atomic<uint64_t> num_rounds;
  uint64_t num_bytes[2];
};

SharedExchange::SharedExchange(int size, int index, int file)
    : Exchange(size, index), memory_(std::make_shared<Mapping>(size * (sizeof(Post) + 2 * kSlotBytes), file)) {}

SharedExchange::SharedExchange(const SharedExchange& peer, int index)
    : Exchange(peer.size, index), memory_(peer.memory_) {}

uint8_t* SharedExchange::slot(int member) const {
  return memory_->data() + size * sizeof(Post) + (2 * member + round_ % 2) * kSlotBytes;
}

void SharedExchange::meet() {
  using namespace std::chrono_literals;
  Post* posts = memory_->data<Post>();
  posts[index].num_bytes[round_ % 2] = num_bytes_[index];
  posts[index].num_rounds.store(round_ + 1, std::memory_order_release);
  for (int member = 0; member < size; ++member) {
    const auto has_posted = [&] { return posts[member].num_rounds.load(std::memory_order_acquire) > round_; };
    // A pipeline's stage may wait for seconds. It oversleeps by about a hundredth.
    if (!spin_until(has_posted, [](auto) { std::this_thread::yield(); })) {
      for (auto nap = 20'000ns; !has_posted(); nap = std::min<std::chrono::nanoseconds>(nap + nap / 100, 5ms))
        std::this_thread::sleep_for(nap);
    }
    if (posts[member].num_bytes[round_ % 2] != num_bytes_[member]) throw std::logic_error("the ranks are out of step");
  }
}

void CarriedExchange::meet() {
  std::vector<std::span<uint8_t>> slots;
  for (int member = 0; member < size; ++member) slots.emplace_back(slot(member), num_bytes_[member]);
  carry_(slots, memory_);
}

}  // namespace headrace
