#include "planning/restore/name_rules.h"

#include <fnmatch.h>

#include <algorithm>
#include <cctype>

#include "base/caller.h"
#include "base/strings.h"
#include "base/throw_error.h"
#include "state/names.h"
#include "state/optimizer.h"

namespace ckpt {
namespace {

constexpr std::string_view kNamesHint =
    "Names start at the top of the state, as in \"model/head.weight\"; `ckpt inspect` lists them.";

}  // namespace

bool glob_matches(const std::string& glob, const std::string& name) {
  return glob == name || fnmatch(glob.c_str(), name.c_str(), 0) == 0 ||
         fnmatch((glob + "[/.]*").c_str(), name.c_str(), 0) == 0;
}

bool has_prefix(std::string_view name, std::string_view prefix) {
  if (!name.starts_with(prefix)) return false;
  if (prefix.empty() || name.size() == prefix.size()) return true;
  const char next = name[prefix.size()];
  return next == '/' || next == '.' || std::ispunct(static_cast<unsigned char>(prefix.back())) != 0;
}

void check_globs_used(const NameFilter& filter, const GlobUsage& usage) {
  const size_t index = std::ranges::find(usage, false) - usage.begin();
  if (index == usage.size()) return;
  const bool is_include = index < filter.include.size();
  throw_error(ErrorCode::kInvalid, "the glob {} in {} matches no name. {}",
              quote_string(is_include ? filter.include[index]
                                      : filter.exclude[index - filter.include.size()]),
              is_include ? "include" : "exclude", kNamesHint);
}

NameRules::NameRules(const MatchOptions& options)
    : options_(options),
      select_(options.select.substr(0, options.select.find_last_not_of('/') + 1)),
      include_used_(options.include.size()),
      exclude_used_(options.exclude.size()),
      rename_used_(options.rename.size()),
      regex_used_(options.rename_regex.size()),
      regex_renamer_(options.rename_regex) {}

void NameRules::scan_saved_names(const Node& root, Source* source, int rank) {
  if (options_.include.empty() && options_.rename_regex.empty()) return;
  scan_entry(root, "", source, rank);
}

NameRules::ScanResult NameRules::scan_entry(const Node& node, const std::string& name,
                                            Source* source, int rank) {
  const bool is_optimizer = is_optimizer_dict(node);
  if (is_optimizer) regex_renamer_.add_optimizer(replace_prefix(name, Usage::kIgnore));
  ScanResult result;
  const auto scan_child = [&](const Node& child, const std::string& child_name) {
    const ScanResult below = scan_entry(child, child_name, source, rank);
    result.has_included_name |= below.has_included_name;
    result.has_moved_name |= below.has_moved_name;
    if (child_name == name) return;
    if (below.has_included_name) ancestors_of_included_.insert(name);
    if (below.has_moved_name) ancestors_of_moved_.insert(name);
  };
  if (node.kind == Kind::kByRank && node.children.empty() && source != nullptr) {
    const Node* value = source->rank_value(node, rank < source->rank_count(node) ? rank : 0, name);
    if (value != nullptr) scan_child(*value, name);
  } else if (node.kind == Kind::kByRank) {
    for (const Node& value : node.children) scan_child(value, name);
  } else {
    for (const Child& child : list_named_children(node, name)) {
      if (node.kind != Kind::kRecord || !is_plain(*child.value))
        scan_child(*child.value, child.name);
    }
  }
  if (is_optimizer && result.has_included_name) {
    ancestors_of_included_.insert(join(name, optimizer_key::kState));
    included_group_names_.push_back(join(name, optimizer_key::kGroups));
  }
  if (!options_.rename_regex.empty()) {
    result.has_moved_name |=
        regex_renamer_.apply_rules(replace_prefix(name, Usage::kIgnore)).moves_from_parent;
  }
  if (options_.include.empty()) return result;
  result.has_included_name |= matches_include_when_renamed(name, Usage::kIgnore);
  if (!result.has_included_name) {
    // No caller visits the names below an omitted entry, but a rule that matches one is no typo.
    is_excluded(name);
    apply_renames(name);
  }
  return result;
}

void NameRules::scan_target_names(const Node& node, const std::string& name) {
  if (options_.include.empty()) return;
  for (const Child& child : list_named_children(node, name)) {
    scan_target_names(*child.value, child.name);
    if (ancestors_of_included_.contains(child.name) ||
        matches_include(child.name, Usage::kIgnore)) {
      ancestors_of_included_.insert(name);
    }
  }
}

bool NameRules::matches_include(const std::string& name, Usage usage) {
  bool has_match = false;
  for (size_t i = 0; i < options_.include.size() && !name.empty(); ++i) {
    if (!glob_matches(options_.include[i], name)) continue;
    has_match = true;
    if (usage == Usage::kRecord) include_used_[i] = true;
  }
  return has_match;
}

bool NameRules::matches_include_when_renamed(const std::string& name, Usage usage) {
  const bool has_match = matches_include(name, usage);
  const std::string target_name = compute_target_name(name, Usage::kIgnore);
  return (target_name != name && matches_include(target_name, usage)) || has_match;
}

bool NameRules::is_included(const std::string& name) {
  return options_.include.empty() || matches_include_when_renamed(name, Usage::kRecord) ||
         std::ranges::any_of(included_group_names_,
                             [&](const std::string& groups) { return has_prefix(name, groups); });
}

bool NameRules::is_target_included(const std::string& name) {
  return options_.include.empty() || matches_include(name, Usage::kRecord);
}

bool NameRules::is_omitted(const std::string& name) {
  const bool has_included_name =
      is_included(name) || name.empty() || ancestors_of_included_.contains(name) ||
      ancestors_of_included_.contains(compute_target_name(name, Usage::kIgnore));
  return is_excluded(name) || !has_included_name;
}

std::optional<std::string> NameRules::apply_select(const std::string& full_name) const {
  if (select_.empty()) return full_name;
  if (full_name == select_) return "";
  if (!full_name.starts_with(select_ + '/')) return std::nullopt;
  return full_name.substr(select_.size() + 1);
}

bool NameRules::is_excluded(const std::string& name) {
  bool excluded = false;
  for (size_t i = 0; i < options_.exclude.size() && !name.empty(); ++i) {
    if (glob_matches(options_.exclude[i], name)) exclude_used_[i] = excluded = true;
  }
  return excluded;
}

bool NameRules::is_target_excluded(const std::string& name) {
  for (size_t i = 0; i < matched_saved_.size() && !name.empty(); ++i) {
    if (!matched_saved_[i] && glob_matches(options_.exclude[i], name)) return is_excluded(name);
  }
  return false;
}

void NameRules::add_alias(const std::string& saved_name, const std::string& target_name) {
  if (apply_renames(saved_name) != target_name) aliases_[saved_name] = target_name;
}

std::string NameRules::apply_renames(const std::string& name) {
  return compute_target_name(name, Usage::kRecord);
}

std::string NameRules::compute_target_name(const std::string& name, Usage usage) {
  if (const auto existing = aliases_.find(name); existing != aliases_.end())
    return existing->second;
  if (options_.rename_regex.empty()) return replace_prefix(name, usage);
  const RegexRenamer::Result& result = regex_renamer_.apply_rules(replace_prefix(name, usage));
  if (usage == Usage::kRecord) {
    for (const size_t index : result.matched_rules) regex_used_[index] = true;
  }
  return result.name;
}

std::string NameRules::replace_prefix(const std::string& name, Usage usage) {
  const std::pair<std::string, std::string>* best = nullptr;
  for (size_t i = 0; i < options_.rename.size() && !name.empty(); ++i) {
    const auto& rule = options_.rename[i];
    if (!has_prefix(name, rule.first)) continue;
    if (usage == Usage::kRecord) rename_used_[i] = true;
    if (best == nullptr || rule.first.size() > best->first.size()) best = &rule;
  }
  return best != nullptr ? best->second + name.substr(best->first.size()) : name;
}

bool NameRules::has_rename_below(const std::string& name) const {
  if (ancestors_of_moved_.contains(name)) return true;
  const auto alias = aliases_.lower_bound(name + '/');
  if (alias != aliases_.end() && alias->first.starts_with(name + '/')) return true;
  return std::ranges::any_of(options_.rename,
                             [&](const auto& rule) { return rule.first.starts_with(name + '/'); });
}

GlobUsage NameRules::get_glob_usage() const {
  GlobUsage usage = include_used_;
  usage.append_range(exclude_used_);
  return usage;
}

void NameRules::check_all_used() const {
  check_globs_used({options_.include, options_.exclude}, get_glob_usage());
  check_renames_used();
}

void NameRules::check_renames_used() const {
  for (size_t i = 0; i < rename_used_.size(); ++i) {
    if (rename_used_[i]) continue;
    throw_error(ErrorCode::kInvalid, "the prefix {} in rename starts no saved name. {}",
                quote_string(options_.rename[i].first), kNamesHint);
  }
  for (size_t i = 0; i < regex_used_.size(); ++i) {
    if (regex_used_[i]) continue;
    throw_error(ErrorCode::kInvalid,
                "the regular expression {} in rename matches no saved name. {}",
                quote_string(options_.rename_regex[i].pattern), kNamesHint);
  }
}

std::string format_exclude_option(std::span<const std::string> names) {
  const std::string list = format_names(names);
  return format_option("exclude", '[' + list + ']', '{' + list + '}');
}

}  // namespace ckpt
