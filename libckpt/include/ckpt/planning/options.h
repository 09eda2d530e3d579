// The options and results of matching a checkpoint to a target state or to devices.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ckpt/base/device.h"

namespace ckpt {

/// How to restore a per-rank value when the rank count has changed.
enum class PerRankPolicy { kRank0, kSkip };

/// Selects entries by globs of their names. An entry is kept if it matches `include`, or that is
/// empty, and does not match `exclude`. A glob also matches every name below a name that it
/// matches.
struct NameFilter {
  std::vector<std::string> include{};
  std::vector<std::string> exclude{};

  [[nodiscard]] bool empty() const { return include.empty() && exclude.empty(); }
};

/// Replaces every match of a regular expression in a name.
struct RegexRename {
  std::string pattern;        ///< In the ECMAScript grammar of std::regex.
  std::string replacement{};  ///< `\1` to `\9` insert a group, and `\\` a backslash.
  /// If set, replaces std::regex, and `pattern` is used only in messages. Returns the new name, or
  /// nullopt if the name has no match.
  std::function<std::optional<std::string>(const std::string& name)> substitute{};
};

struct MatchOptions {
  bool strict = true;                  ///< If false, missing and unexpected names are skipped.
  bool cast = false;                   ///< Allows a target tensor to have another dtype.
  std::string select{};                ///< The saved subtree to use as the root.
  std::vector<std::string> include{};  ///< Globs of the only names to restore. Empty for all.
  std::vector<std::string> exclude{};  ///< Globs of names not to restore.
  std::vector<std::pair<std::string, std::string>> rename{};  ///< Saved prefix to target prefix.
  std::vector<RegexRename> rename_regex{};                    ///< Applied in order, after `rename`.
  std::vector<std::pair<std::string, PerRankPolicy>> per_rank{};  ///< The first matching glob wins.
  /// The device for tensors saved from a GPU, if the target state does not determine one.
  Device local_device{};
};

struct RestoreReport {
  std::vector<std::string> restored;
  std::vector<std::string> missing;     ///< In the target state, but not in the checkpoint.
  std::vector<std::string> unexpected;  ///< In the checkpoint, but not in the target state.
  std::vector<std::string> skipped;     ///< Intentionally not restored.
};

/// Ordered rules from a selector to a target. The first match wins, and unmatched tensors go to the
/// host. A selector is a saved device ("cuda:0", "cuda:*", "cpu") or a name glob. A target is
/// "cpu", "cuda:N", "meta", "saved", or "local" (alias "cuda").
using DeviceMap = std::vector<std::pair<std::string, std::string>>;

}  // namespace ckpt
