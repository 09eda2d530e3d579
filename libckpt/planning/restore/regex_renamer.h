#pragma once

#include <span>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "ckpt/planning/options.h"

namespace ckpt {

/// Applies RegexRename rules, in order, to the names of a tree. A name that no rule changes follows
/// its parent.
class RegexRenamer {
 public:
  struct Result {
    std::string name;
    std::vector<size_t> matched_rules{};
    bool moves_from_parent = false;  ///< Whether `name` differs from that of following the parent.
    bool is_in_optimizer = false;
  };

  /// Throws kInvalid for a malformed pattern or replacement.
  explicit RegexRenamer(std::span<const RegexRename> rules);

  /// Exempts the names below the optimizer `name`, whose keys its parameter groups refer to. Must
  /// precede apply_rules() for those names.
  void add_optimizer(const std::string& name) { optimizer_names_.insert(name); }

  /// The result shares the lifetime of this object.
  const Result& apply_rules(const std::string& name);

 private:
  std::vector<RegexRename> rules_;  // Each has `substitute`.
  std::unordered_set<std::string> optimizer_names_;
  std::unordered_map<std::string, Result> results_;
};

}  // namespace ckpt
