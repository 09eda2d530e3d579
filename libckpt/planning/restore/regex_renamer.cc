#include "planning/restore/regex_renamer.h"

#include <regex>
#include <utility>

#include "base/strings.h"
#include "base/throw_error.h"
#include "state/names.h"

namespace ckpt {
namespace {

// Converts the replacement of `rule` to the format string of std::regex_replace().
std::string convert_replacement(const RegexRename& rule, size_t group_count) {
  std::string format;
  const std::string& text = rule.replacement;
  for (size_t index = 0; index < text.size(); ++index) {
    if (text[index] != '\\') {
      format.append(text[index] == '$' ? 2 : 1, text[index]);
      continue;
    }
    const char escaped = text[++index];  // NUL after a trailing backslash.
    if (escaped == '\\') {
      format += escaped;
    } else if (escaped >= '1' && escaped <= '9' &&
               std::cmp_less_equal(escaped - '0', group_count)) {
      format.append("$0") += escaped;
    } else {
      throw_error(ErrorCode::kInvalid,
                  "the replacement {} has a backslash that is followed by neither a backslash nor "
                  "a group number. The pattern {} has {}.",
                  quote_string(text), quote_string(rule.pattern),
                  pluralize(static_cast<int64_t>(group_count), "group"));
    }
  }
  return format;
}

RegexRename compile_rule(RegexRename rule) {
  if (rule.substitute) return rule;
  std::regex pattern;
  try {
    pattern.assign(rule.pattern);
  } catch (const std::regex_error& error) {
    throw_error(ErrorCode::kInvalid, "{} is not a valid ECMAScript regular expression: {}",
                quote_string(rule.pattern), error.what());
  }
  rule.substitute = [pattern, format = convert_replacement(rule, pattern.mark_count())](
                        const std::string& name) -> std::optional<std::string> {
    if (!std::regex_search(name, pattern)) return std::nullopt;
    return std::regex_replace(name, pattern, format);
  };
  return rule;
}

}  // namespace

RegexRenamer::RegexRenamer(std::span<const RegexRename> rules) : results_{{"", {}}} {
  for (const RegexRename& rule : rules) rules_.push_back(compile_rule(rule));
}

const RegexRenamer::Result& RegexRenamer::apply_rules(const std::string& name) {
  if (const auto cached = results_.find(name); cached != results_.end()) return cached->second;
  const size_t separator = name.rfind('/');
  const std::string parent_name = separator == std::string::npos ? "" : name.substr(0, separator);
  const Result& parent = apply_rules(parent_name);
  Result result{
      .name = name,
      .is_in_optimizer = parent.is_in_optimizer || optimizer_names_.contains(parent_name)};
  for (size_t index = 0; index < rules_.size() && !result.is_in_optimizer; ++index) {
    if (std::optional<std::string> renamed = rules_[index].substitute(result.name)) {
      result.name = std::move(*renamed);
      result.matched_rules.push_back(index);
    }
  }
  const std::string inherited = join(parent.name, std::string_view(name).substr(separator + 1));
  if (result.name == name && parent.name != parent_name) result.name = inherited;
  result.moves_from_parent = result.name != inherited;
  return results_.emplace(name, std::move(result)).first->second;
}

}  // namespace ckpt
