// The one collective: each member of a group puts out some items, and takes what it wants of everyone's.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "runtime/checks.h"
#include "runtime/memory.h"
#include "runtime/thread_pool.h"

namespace headrace {

class Exchange {
 public:
  static constexpr size_t kSlotBytes = 4 << 20;  // more items than fit go in several rounds

  struct Share {
    int num_items;
    size_t item_bytes;
  };

  virtual ~Exchange() = default;

  // All members call this with the same shares. It calls put(item, to) for this member's items, and then
  // take(member, item, from) for all, its own too.
  template <class ShareOf, class Put, class Take>
  void all_gather(ThreadPool& pool, ShareOf share_of, Put put, Take take) {
    Share largest{0, 1};
    for (int member = 0; member < size; ++member) {
      const Share share = share_of(member);
      largest = {std::max(largest.num_items, share.num_items), std::max(largest.item_bytes, share.item_bytes)};
    }
    require(largest.item_bytes <= kSlotBytes, "at most 2^22 bytes in a row that is exchanged", largest.item_bytes);
    const int round_items = static_cast<int>(kSlotBytes / largest.item_bytes);
    const int task_items = static_cast<int>(kTaskBytes / largest.item_bytes) + 1;
    for (int first = 0; first < largest.num_items; first += round_items, ++round_) {
      const auto visit = [&](int member, int task, auto call) {
        const Share share = share_of(member);
        const int end = std::min({share.num_items - first, round_items, (task + 1) * task_items});
        for (int i = task * task_items; i < end; ++i) call(first + i, slot(member) + i * share.item_bytes);
      };
      const int num_tasks = (std::min(round_items, largest.num_items - first) + task_items - 1) / task_items;
      pool.run(num_tasks, [&](int task, int) { visit(index, task, put); });
      for (int member = 0; member < size; ++member) {
        const Share share = share_of(member);
        num_bytes_[member] = std::clamp(share.num_items - first, 0, round_items) * share.item_bytes;
      }
      pool.away(0, [&] { meet(); });
      pool.run(num_tasks, [&](int task, int) {
        for (int member = 0; member < size; ++member)
          visit(member, task, [&](int item, const uint8_t* from) { take(member, item, from); });
      });
    }
  }

  const int size, index;

 protected:
  Exchange(int size, int index);

  virtual uint8_t* slot(int member) const = 0;  // of this round
  // Returns when every slot holds its member's bytes.
  virtual void meet() = 0;

  uint64_t round_ = 0;
  std::vector<size_t> num_bytes_;  // of each member, in this round

 private:
  static constexpr size_t kTaskBytes = 32 << 10;
};

// Between the processes of one host, through a file that they all map. Waits end only with the process: whoever started
// the members watches them, and ends them all when one fails.
class SharedExchange : public Exchange {
 public:
  // Sizes the file, which starts empty. The caller may close it afterwards.
  SharedExchange(int size, int index, int file);
  // Between threads. ThreadSanitizer sees members meet only if they use the same addresses.
  SharedExchange(const SharedExchange& peer, int index);

 private:
  struct Post;

  uint8_t* slot(int member) const override;
  void meet() override;

  const std::shared_ptr<const Mapping> memory_;
};

// Between hosts. `carry` sends this member's slot to the others, and fills theirs.
class CarriedExchange : public Exchange {
 public:
  // A transfer that outlasts the call, as after a failure, must hold `memory`, in which the slots lie.
  using Carry =
      std::function<void(const std::vector<std::span<uint8_t>>& slots, const std::shared_ptr<const Mapping>& memory)>;

  CarriedExchange(int size, int index, Carry carry)
      : Exchange(size, index), carry_(std::move(carry)), memory_(std::make_shared<Mapping>(size * kSlotBytes)) {}

 private:
  uint8_t* slot(int member) const override { return memory_->data() + member * kSlotBytes; }
  void meet() override;

  const Carry carry_;
  const std::shared_ptr<const Mapping> memory_;
};

}  // namespace headrace
