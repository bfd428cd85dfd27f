#include "runtime/numa.h"

#include <algorithm>

#include "runtime/affinity.h"
#include "runtime/checks.h"
#include "runtime/memory.h"

namespace headrace {

Nodes::Nodes(std::vector<Node> nodes, int num_threads) : nodes_(std::move(nodes)) {
  for (int node = 0; node < size(); ++node) {
    const int num_left = num_threads - static_cast<int>(node_of_.size());
    node_of_.insert(node_of_.end(), checked_range(nodes_[node].num_threads, 0, num_left, "threads of a node"), node);
  }
  require(nodes_.empty() || node_of_.size() == size_t(num_threads), "a node for every thread", node_of_.size());
}

void Nodes::go_home(int thread) const {
  if (nodes_.empty()) return;
  const std::vector<int>& cpus = nodes_[node_of(thread)].cpus;
  if (!std::ranges::count(cpus, current_cpu())) visit_cpus(pthread_self(), cpus);
}

// The system puts a page in the node that first writes to it. That needs no privilege, where mbind and move_pages are
// refused in most containers. A huge page cannot be divided, so it goes to the thread that reads its middle.
size_t Nodes::touch(int thread, std::span<const std::span<uint8_t>> matrices) const {
  constexpr size_t kSmallestPageBytes = 4096;
  size_t num_bytes = 0;
  visit_cpus(pthread_self(), nodes_[node_of(thread)].cpus, [&] {
    for (const std::span<uint8_t> matrix : matrices) {
      for (size_t begin = 0, end; begin < matrix.size(); begin = end) {
        const size_t to_next_page = kHugePageBytes - reinterpret_cast<uintptr_t>(&matrix[begin]) % kHugePageBytes;
        end = std::min(matrix.size(), begin + to_next_page);
        if ((begin + end) / 2 * node_of_.size() / matrix.size() != size_t(thread)) continue;
        for (size_t offset = begin; offset < end; offset += kSmallestPageBytes) matrix[offset] = 0;
        num_bytes += end - begin;
      }
    }
  });
  return num_bytes;
}

}  // namespace headrace
