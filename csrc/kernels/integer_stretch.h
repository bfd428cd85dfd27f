// What the products on a matrix unit share: a stretch of a panel is unpacked into L1, and all the rows pass over it.
#pragma once

#include "kernels/integer_product.h"

namespace headrace::HEADRACE_ISA {

constexpr int kStretchGroups = 32;  // which take 20 to 24 KB

template <class Arithmetic>
struct Stretch {
  typename Arithmetic::UnpackedGroup groups[kStretchGroups];
  int num_groups;
  bool is_first;  // else `out` has the totals so far
  const ActivationGroup* x;
  size_t row_groups;
  float* out;
  size_t out_stride;
  const uint8_t* upcoming;  // the stored bytes of the next stretch
  int upcoming_bytes;

  HEADRACE_INLINE Floats total_of(int row) const { return is_first ? splat(0) : load(out + row * out_stride); }
};

// Prefetches the next stretch in equal shares, so that reading memory overlaps all of this one's work.
class StretchPrefetcher {
 public:
  template <class Arithmetic>
  StretchPrefetcher(const Stretch<Arithmetic>& stretch, int num_shares)
      : next_(stretch.upcoming), share_(ceil_div(stretch.upcoming_bytes, num_shares)) {}

  HEADRACE_INLINE void fetch_share() {
    for (int offset = 0; offset < share_; offset += sizeof(Ints)) __builtin_prefetch(next_ + offset, 0, 2);
    next_ += share_;
  }

 private:
  const uint8_t* next_;
  int share_;
};

// Calls arrange(levels) on each group that it unpacks, and multiply(stretch) on each stretch.
template <class Product, class Arrange, class Multiply>
HEADRACE_INLINE void for_each_stretch(const Product& product, int num_panels, Arrange arrange, Multiply multiply) {
  Stretch<typename Product::Arithmetic> stretch;
  stretch.row_groups = product.num_groups;
  stretch.out_stride = product.out_stride;
  for (int panel = 0; panel < num_panels; ++panel) {
    product.prepare(0, panel);
    const uint8_t* group = product.values + panel * product.stride;
    for (size_t first = 0; first < product.num_groups; first += kStretchGroups) {
      const uint8_t* begin = group;
      stretch.num_groups = smaller(kStretchGroups, product.num_groups - first);
      for (int i = 0; i < stretch.num_groups; ++i, group += product.group_stride) {
        group = product.template skip_header<0>(group, first + i, 0, 0);
        product.unpack(product.scales, 0, panel, group, first + i, stretch.groups[i]);
        arrange(stretch.groups[i].levels);
      }
      stretch.is_first = first == 0;
      stretch.x = product.x + first;
      stretch.out = product.out + panel * kLanes;
      stretch.upcoming = group;
      stretch.upcoming_bytes = (group - begin) / stretch.num_groups * smaller(kStretchGroups, product.num_groups);
      multiply(stretch);
    }
  }
}

}  // namespace headrace::HEADRACE_ISA
