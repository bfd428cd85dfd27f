// Moves a buffer's columns or rows between ranks. Nothing is ever summed across them, so no bit can change.
#pragma once

#include <cstring>

#include "executor/stage.h"
#include "runtime/exchange.h"

namespace headrace {

// Member i of the exchange has [bounds[i], bounds[i + 1]).
struct Deal {
  std::shared_ptr<Exchange> exchange;
  std::vector<int> bounds;

  Deal(std::shared_ptr<Exchange> among, std::vector<int> ends) : exchange(std::move(among)), bounds(std::move(ends)) {
    require(exchange && bounds.size() == size_t(exchange->size) + 1 && bounds[0] == 0 && std::ranges::is_sorted(bounds),
            "a run for each rank");
  }

  int first() const { return bounds[exchange->index]; }
  int count() const { return bounds[exchange->index + 1] - first(); }
  int total() const { return bounds.back(); }
  int owner(int index) const { return static_cast<int>(std::ranges::upper_bound(bounds, index) - bounds.begin()) - 1; }
};

// Where a cache group's blocks lie. The members of an exchange hold them in turn; without one, this rank holds all.
struct BlockPlaces {
  int num_holders, own_index;

  explicit BlockPlaces(const Exchange* holders)
      : num_holders(holders ? holders->size : 1), own_index(holders ? holders->index : 0) {}

  int holder(int block_id) const { return block_id % num_holders; }
  bool is_own(int block_id) const { return holder(block_id) == own_index; }
  int place(int block_id) const { return block_id / num_holders; }  // in its holder's memory
  int num_places(int num_blocks) const { return ceil_div(num_blocks, num_holders); }
};

class ColumnGather {
 public:
  // `from` is null if this rank has no columns.
  ColumnGather(Deal deal, const Buffer* from, const Buffer& to) : deal(std::move(deal)), from(from), to(to) {
    require(this->deal.total() == to.width && this->deal.count() == (from ? from->width : 0) && from != &to &&
                (!from || from->rounding == to.rounding) && (!to.grouped || cuts_groups_whole(this->deal)),
            "columns that make up the row");
  }

  static bool cuts_groups_whole(const Deal& deal) {
    return std::ranges::all_of(deal.bounds, [&](int end) { return end % kGroupSize == 0 || end == deal.total(); });
  }

  // Of the rows, only those with is_wanted(row) arrive.
  template <class IsWanted>
  void run(ThreadPool& pool, int first_row, int num_rows, IsWanted is_wanted) const {
    const auto bytes_of = [&](int member) { return offset(member + 1) - offset(member); };
    deal.exchange->all_gather(
        pool, [&](int member) { return Exchange::Share{bytes_of(member) ? num_rows : 0, bytes_of(member)}; },
        [&](int row, uint8_t* slot) {
          std::memcpy(slot, from->bytes(first_row + row), bytes_of(deal.exchange->index));
        },
        [&](int member, int row, const uint8_t* slot) {
          if (is_wanted(row)) std::memcpy(to.bytes(first_row + row) + offset(member), slot, bytes_of(member));
        });
  }

  const Deal deal;
  const Buffer* const from;
  const Buffer& to;

 private:
  size_t offset(int member) const {
    const int column = deal.bounds[member];
    return to.grouped ? ceil_div(column, kGroupSize) * sizeof(ActivationGroup) : column * sizeof(float);
  }
};

// Copies bytes from one member to another. Each pointer matters only on its own member.
inline void send_bytes(ThreadPool& pool, Exchange& exchange, int sender, const uint8_t* from, int receiver, uint8_t* to,
                       size_t num_bytes) {
  constexpr size_t kItemBytes = 4096;
  const int num_items = static_cast<int>((num_bytes + kItemBytes - 1) / kItemBytes);
  const auto size_of = [&](int item) { return std::min(kItemBytes, num_bytes - item * kItemBytes); };
  exchange.all_gather(
      pool, [&](int member) { return Exchange::Share{member == sender ? num_items : 0, kItemBytes}; },
      [&](int item, uint8_t* slot) { std::memcpy(slot, from + item * kItemBytes, size_of(item)); },
      [&](int, int item, const uint8_t* slot) {
        if (exchange.index == receiver) std::memcpy(to + item * kItemBytes, slot, size_of(item));
      });
}

// Member i has rows [bounds[i], bounds[i + 1]) of `from`, which may be `to`.
inline void gather_rows(ThreadPool& pool, Exchange& exchange, std::span<const int> bounds, const Buffer& from,
                        const Buffer& to) {
  exchange.all_gather(
      pool, [&](int member) { return Exchange::Share{bounds[member + 1] - bounds[member], to.row_bytes()}; },
      [&](int row, uint8_t* slot) { std::memcpy(slot, from.bytes(bounds[exchange.index] + row), to.row_bytes()); },
      [&](int member, int row, const uint8_t* slot) {
        if (member != exchange.index || &from != &to) std::memcpy(to.bytes(bounds[member] + row), slot, to.row_bytes());
      });
}

}  // namespace headrace
