// Keeps each thread near its weights on a host with several NUMA nodes, without pinning it.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace headrace {

struct Node {
  std::vector<int> cpus;
  int num_threads;
};

// The threads are numbered through the nodes in order. Without nodes, or outside Linux, nothing moves.
class Nodes {
 public:
  Nodes() = default;
  Nodes(std::vector<Node> nodes, int num_threads);

  int size() const { return static_cast<int>(nodes_.size()); }
  int node_of(int thread) const { return node_of_[thread]; }

  // Moves the calling thread to the node of `thread` if it is elsewhere. Its affinity mask is left as it was, so the
  // system may move it again to make room for another process.
  void go_home(int thread) const;
  // Commits the pages that `thread` will read of each of these fresh matrices in its node. Returns their bytes.
  size_t touch(int thread, std::span<const std::span<uint8_t>> matrices) const;

 private:
  std::vector<Node> nodes_;
  std::vector<int> node_of_;
};

}  // namespace headrace
