#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "ckpt/planning/options.h"
#include "ckpt/state/source.h"
#include "planning/restore/regex_renamer.h"

namespace ckpt {

/// Returns true if `glob` matches `name`, or a prefix of it that is followed by '/' or '.'. `*`
/// matches any text, including '/'; `?` and `[...]` are as in the shell.
bool glob_matches(const std::string& glob, const std::string& name);

/// Returns true if `name` starts with `prefix` at a level boundary: "h.1" is a prefix of
/// "h.1.weight", but not of "h.10.weight".
bool has_prefix(std::string_view name, std::string_view prefix);

/// Whether each glob of a NameFilter has matched a name: those of `include`, then of `exclude`.
using GlobUsage = std::vector<bool>;

/// Throws kInvalid for a glob that matched nothing, which is probably a typo.
void check_globs_used(const NameFilter& filter, const GlobUsage& usage);

/// Applies the options `select`, `include`, `exclude`, `rename` and `rename_regex`, and records
/// which rules have matched.
class NameRules {
 public:
  explicit NameRules(const MatchOptions& options);

  [[nodiscard]] const MatchOptions& options() const { return options_; }

  /// Finds the entries of the selected subtree that contain an included or regex-renamed name. Must
  /// precede is_omitted() and has_rename_below(). Per-rank values that are not inline are those of
  /// `rank` in `source`.
  void scan_saved_names(const Node& root, Source* source = nullptr, int rank = 0);

  /// Finds the entries of a target tree that contain an included name.
  void scan_target_names(const Node& node, const std::string& name = {});

  /// Returns `full_name` relative to the selected subtree, or nullopt if it is outside.
  [[nodiscard]] std::optional<std::string> apply_select(const std::string& full_name) const;

  bool is_excluded(const std::string& name);

  /// Returns true if `include` is empty, or matches the saved `name` or the name it is renamed to.
  /// An optimizer's parameter groups are included with any of its state.
  bool is_included(const std::string& name);

  /// Returns true if `include` is empty or matches the target `name`.
  bool is_target_included(const std::string& name);

  /// Returns true if the saved `name` is excluded, or neither it nor a name below it is included.
  bool is_omitted(const std::string& name);

  /// Like is_excluded(), using only the globs that matched no saved name, which therefore refer to
  /// target names.
  bool is_target_excluded(const std::string& name);

  /// Must be called once is_excluded() has seen all saved names.
  void finish_saved_names() { matched_saved_ = exclude_used_; }

  /// Returns the target name for a saved name. The longest matching prefix is replaced, and then
  /// each regular expression in turn.
  std::string apply_renames(const std::string& name);

  /// Makes apply_renames() return `target_name` for exactly `saved_name`.
  void add_alias(const std::string& saved_name, const std::string& target_name);

  /// Returns true if a rule may apply to a descendant of `name`, though not to `name` itself.
  [[nodiscard]] bool has_rename_below(const std::string& name) const;

  [[nodiscard]] GlobUsage get_glob_usage() const;

  /// Throws kInvalid for a rule that matched nothing, which is probably a typo.
  void check_all_used() const;
  void check_renames_used() const;

 private:
  /// Whether a match counts as a use of its rule. One in a scan does not, because it may be inside
  /// a value that is restored as a unit.
  enum class Usage { kRecord, kIgnore };

  struct ScanResult {
    bool has_included_name = false;
    bool has_moved_name = false;
  };

  ScanResult scan_entry(const Node& node, const std::string& name, Source* source, int rank);
  bool matches_include(const std::string& name, Usage usage);
  bool matches_include_when_renamed(const std::string& name, Usage usage);
  std::string replace_prefix(const std::string& name, Usage usage);
  std::string compute_target_name(const std::string& name, Usage usage);

  const MatchOptions& options_;
  std::string select_;
  std::vector<bool> include_used_;
  std::vector<bool> exclude_used_;
  std::vector<bool> matched_saved_;
  std::vector<bool> rename_used_;
  std::vector<bool> regex_used_;
  RegexRenamer regex_renamer_;
  std::map<std::string, std::string> aliases_;
  std::unordered_set<std::string> ancestors_of_included_;
  std::unordered_set<std::string> ancestors_of_moved_;
  std::vector<std::string> included_group_names_;
};

/// Formats the `exclude` option that lists `names`, for an error message.
std::string format_exclude_option(std::span<const std::string> names);

}  // namespace ckpt
