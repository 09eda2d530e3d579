#pragma once

#include <map>

#include "formats/dcp/dcp_index.h"

namespace ckpt::torch_format {

/// Builds a tree from the values of DCP items and their paths.
class DcpTree {
 public:
  explicit DcpTree(AllocationLimit& allocation_limit) : allocation_limit_(allocation_limit) {}

  void insert(const DcpItem& item, Node value);
  Node finish();

 private:
  struct Level {
    size_t child_index = 0;  // The index among the parent node's children.
    bool is_value = false;
    std::map<Node, Level> children;
  };

  AllocationLimit& allocation_limit_;
  Node tree_ = Node::dict();
  Level root_;
};

}  // namespace ckpt::torch_format
