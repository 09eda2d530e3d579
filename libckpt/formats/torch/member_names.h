#pragma once

#include <deque>
#include <string>
#include <unordered_map>
#include <vector>

#include "formats/torch/common.h"

namespace ckpt::torch_format {

/// Names each value inside a pickled object by the shortest path of attributes, keys and indices to
/// it, joined with dots. A module's tensors get their state dict names.
class MemberNames {
 public:
  MemberNames(const Value& root, AllocationLimit& allocation_limit);

  [[nodiscard]] bool contains(const Value& value) const { return paths_.contains(&value); }

  /// Returns one name, or several for a tensor that modules share. All returned names are unique.
  std::vector<std::string> assign_names(const Value& value);

 private:
  struct PathNode {
    const Value* value;
    const PathNode* parent;
    std::string level;   // Empty if this edge adds no name component.
    bool lists_tensors;  // A module's dict of parameters or buffers.
  };

  void visit(const PathNode& node);
  void visit_entries(const PathNode& node, const Values& entries);
  void enqueue(const PathNode& from, const Value* value, std::string level,
               bool lists_tensors = false);

  AllocationLimit& allocation_limit_;
  std::deque<PathNode> path_nodes_;
  std::vector<const PathNode*>
      current_queue_;                        // The breadth-first queue for the current name depth.
  std::vector<const PathNode*> next_queue_;  // The queue for the next depth.
  std::unordered_map<const Value*, std::vector<const PathNode*>> paths_;
  std::unordered_map<std::string, int> name_counts_;
};

}  // namespace ckpt::torch_format
