#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "planning/restore/match_optimizer.h"
#include "state/optimizer.h"

namespace ckpt {

/// Returns the full name of a target parameter, or else the name of its optimizer state.
std::string get_parameter_name(const MatchContext& context, const OptimizerParameter& target);

/// Finds the saved options for each group of a target optimizer, from its matched parameters.
class GroupMatcher {
 public:
  /// Without `has_group_order`, each saved parameter has a separate group, in arbitrary order. All
  /// arguments must outlive this object.
  GroupMatcher(const MatchContext& context, const Node& target, const std::string& target_name,
               const Node& saved, const std::string& saved_name, bool has_group_order);

  /// Returns this rank's list of saved groups, or null if it has none.
  [[nodiscard]] const Node* get_saved_groups() const { return saved_groups_; }

  /// Returns false if the saved groups are absent or excluded.
  [[nodiscard]] bool restores_options() const;

  /// If groups were saved per rank, sets the `group` of the parameters that other ranks saved.
  void find_groups_on_other_ranks(std::span<OptimizerParameter> saved_parameters) const;

  /// Records a matched parameter. Throws kMismatch if it was saved from another optimizer class.
  /// Both arguments must outlive this object.
  void add_pair(const OptimizerParameter& target, const OptimizerParameter& saved);

  /// Adds the options and the saved index of each target group to the optimizer's `change`. Throws
  /// kMismatch if the parameters of one target group were saved with different options.
  void add_group_changes(Node& change);

 private:
  struct Pair {
    const OptimizerParameter* target;
    const Node* saved_group;
  };

  Node match_group(const Node& target_group, int64_t index, Node& saved_indices);
  [[nodiscard]] Node extract_options(const Node& saved_group, const Node& target_group) const;
  [[nodiscard]] int64_t find_saved_index(const Node* saved_group, int64_t fallback) const;

  const MatchContext& context_;
  const Node& target_dict_;
  const Node& saved_dict_;
  const std::string& target_name_;
  const std::string& saved_name_;
  const std::string target_groups_name_;
  const std::string saved_groups_name_;
  const Node* saved_groups_;
  bool has_group_order_;
  std::map<const Node*, std::vector<Pair>> pairs_;  // By target group.
};

}  // namespace ckpt
