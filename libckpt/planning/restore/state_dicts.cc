#include "planning/restore/state_dicts.h"

#include <algorithm>

#include "base/caller.h"
#include "base/strings.h"
#include "base/throw_error.h"
#include "state/names.h"
#include "state/optimizer.h"
#include "state/wrappers.h"

namespace ckpt {
namespace {

struct Entry {
  std::string name;
  std::string key;  // Dotted, relative to the target module, after `rename`.
  bool is_ordered = false;
  bool is_optional = false;
};

struct Module {
  std::vector<Child> entries;  // Of the target module.
  std::unordered_map<std::string, size_t> by_key;
  std::unordered_multimap<std::string, size_t> by_stripped_key;  // Keys without wrapper levels.
  std::vector<Entry> saved;
};

// Returns true if removing levels from `saved` can produce `target`.
bool is_level_subsequence(std::string_view saved, std::string_view target) {
  const std::vector<std::string_view> target_levels = split_levels(target);
  size_t found = 0;
  for (const std::string_view level : split_levels(saved)) {
    if (found < target_levels.size() && level == target_levels[found]) ++found;
  }
  return found == target_levels.size();
}

// Returns the length of the keys' common prefix to remove. The module may have a real submodule
// named "module", so this maximizes the number of keys that match.
size_t find_wrapper_prefix_size(const Module& module) {
  size_t best = 0;
  int64_t max_count = -1;
  for (size_t size = 0; !module.saved.empty();) {
    const int64_t count = std::ranges::count_if(module.saved, [&](const Entry& entry) {
      return module.by_key.contains(entry.key.substr(size));
    });
    if (count > max_count) best = size;
    max_count = std::max(max_count, count);
    const std::string_view first = module.saved[0].key;
    const size_t dot = first.find('.', size);
    const auto has_same_prefix = [&](const Entry& e) {
      return e.key.starts_with(first.substr(0, dot + 1));
    };
    if (dot == std::string::npos || !is_wrapper_level(first.substr(size, dot - size)) ||
        !std::ranges::all_of(module.saved, has_same_prefix)) {
      break;
    }
    size = dot + 1;
  }
  return best;
}

class StateDictMatcher {
 public:
  StateDictMatcher(const Source& source, const TargetModules& modules, NameRules& rules)
      : source_(source), target_modules_(modules), rules_(rules) {
    for (const auto& [name, node] : modules)
      names_[name.empty() ? "" : to_dotted_name(name) + '.'] = name;
  }

  StateDicts match_entries(const Node& saved) {
    collect_entries(saved, {});
    for (auto& [prefix, module] : modules_) match_module(module);
    return std::move(result_);
  }

 private:
  // Returns the target module that contains the dotted name `key`, if any, and removes the module's
  // prefix from `key`.
  Module* find_module(std::string& key) {
    for (size_t size = key.size(); size != std::string::npos;) {
      size = size > 0 ? key.rfind('.', size - 1) : std::string::npos;
      const auto existing = names_.find(key.substr(0, size + 1));
      if (existing == names_.end()) continue;
      key.erase(0, size + 1);
      const auto [module, inserted] = modules_.try_emplace(existing->first);
      if (inserted) index_module(module->second, existing->second);
      return &module->second;
    }
    return nullptr;
  }

  void index_module(Module& module, const std::string& name) const {
    module.entries = list_named_children(target_modules_.at(name)->unwrap_objects(), name);
    for (size_t i = 0; i < module.entries.size(); ++i) {
      module.by_key.emplace(module.entries[i].key->text, i);
      module.by_stripped_key.emplace(strip_wrappers(module.entries[i].key->text), i);
    }
  }

  void collect_entries(const Node& node, Entry entry) {
    if (node.is_object(tag::kModule) || is_optimizer_dict(node.unwrap_objects())) return;
    entry.key = to_dotted_name(rules_.apply_renames(entry.name));
    Module* module = entry.name.empty() ? nullptr : find_module(entry.key);
    const bool is_entry =
        module != nullptr && module->by_stripped_key.contains(strip_wrappers(entry.key));
    const Node* members = get_named_members(node.unwrap_objects());
    const Node& inner = members != nullptr ? *members : node.unwrap_objects();
    if (is_entry || (inner.kind != Kind::kDict && inner.kind != Kind::kList) || is_plain(inner)) {
      if (is_entry)
        module->saved.push_back(std::move(entry));
      else if (entry.is_optional)
        result_.unused_members.insert(entry.name);
      return;
    }
    const auto is_parameter = [](const Node& n) {
      return n.kind == Kind::kTensor && n.text.ends_with("parameter");
    };
    const bool is_module = members != nullptr && std::ranges::any_of(inner.children, is_parameter);
    const bool is_ordered =
        members == nullptr && (inner.text == "OrderedDict" || source_.info().format == "torch");
    for (Child& child : list_named_children(inner, entry.name)) {
      const bool is_optional = entry.is_optional || (is_module && !is_parameter(*child.value)) ||
                               (members != nullptr && is_plain(*child.value));
      collect_entries(*child.value, {std::move(child.name), {}, is_ordered, is_optional});
    }
  }

  static std::vector<size_t> find_candidates(const Module& module, const std::string& key) {
    if (const auto existing = module.by_key.find(key); existing != module.by_key.end()) {
      return {existing->second};
    }
    std::vector<size_t> found;
    for (auto [iterator, end] = module.by_stripped_key.equal_range(strip_wrappers(key));
         iterator != end; ++iterator) {
      if (is_level_subsequence(key, module.entries[iterator->second].key->text))
        found.push_back(iterator->second);
    }
    return found;
  }

  void match_module(const Module& module) {
    const size_t prefix = find_wrapper_prefix_size(module);
    // Excluded entries come last, so that they never displace an entry that is to be restored.
    for (const bool excluded : {false, true}) {
      for (const Entry& entry : module.saved) {
        if (rules_.is_omitted(entry.name) != excluded) continue;
        const std::vector<size_t> found = find_candidates(module, entry.key.substr(prefix));
        if (found.size() > 1 && !excluded) {
          throw_error(ErrorCode::kMismatch,
                      "{} is ambiguous: without its wrapper levels, it could be {} or {}. Pass {}.",
                      format_entry_name(entry.name),
                      format_entry_name(module.entries[found[0]].name),
                      format_entry_name(module.entries[found[1]].name), format_option("rename"));
        }
        if (found.size() == 1) add_match(module, entry, found[0], excluded);
      }
    }
  }

  void add_match(const Module& module, const Entry& entry, size_t index, bool excluded) {
    const std::string& target_name = module.entries[index].name;
    const auto [existing, inserted] = result_.by_target_name.try_emplace(
        target_name, SavedEntry{entry.name, static_cast<int64_t>(index),
                                entry.is_ordered ? &entry - module.saved.data() : -1});
    if (inserted) return rules_.add_alias(entry.name, target_name);
    if (excluded) return;
    throw_error(ErrorCode::kMismatch,
                "{} is ambiguous: both {} and {} match it. Exclude one of them.",
                format_entry_name(target_name), format_entry_name(existing->second.name),
                format_entry_name(entry.name));
  }

  const Source& source_;
  const TargetModules& target_modules_;
  NameRules& rules_;
  std::unordered_map<std::string, std::string> names_;  // Target module names, by dotted prefix.
  std::map<std::string, Module> modules_;  // Modules with saved entries, by dotted prefix.
  StateDicts result_;
};

}  // namespace

StateDicts match_state_dicts(const Source& source, const Node& saved, const TargetModules& modules,
                             NameRules& rules) {
  return modules.empty() ? StateDicts()
                         : StateDictMatcher(source, modules, rules).match_entries(saved);
}

}  // namespace ckpt
