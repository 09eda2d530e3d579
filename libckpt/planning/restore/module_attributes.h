// The attributes of saved state dicts that are keyed by dotted names, such as module versions.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "planning/restore/extractor.h"
#include "planning/restore/name_rules.h"

namespace ckpt {

/// Collects one attribute from all saved dicts, under the names that its keys have in the target.
class ModuleAttribute {
 public:
  /// `rules` and `extractor` must outlive this.
  ModuleAttribute(std::string_view attribute, NameRules& rules, Extractor& extractor)
      : key_(Node::attribute(attribute)), rules_(rules), extractor_(extractor) {}

  /// Adds the attribute of `saved_dict`. Its entries are indexed on first use.
  void collect(const Node& saved_dict, const std::string& saved_name);

  /// Returns a dict of the collected entries within the target module `module_name`, by relative
  /// name.
  [[nodiscard]] Node extract(const std::string& module_name);

  /// Whether there is an entry for the target `name`.
  [[nodiscard]] bool contains(const std::string& name);

 private:
  void index_pending_dicts();

  Node key_;
  NameRules& rules_;
  Extractor& extractor_;
  std::vector<std::pair<const Node*, std::string>> pending_;  // Attribute values and dict names.
  std::map<std::string, const Node*> values_;  // By dotted target name, with a trailing '.'.
};

}  // namespace ckpt
