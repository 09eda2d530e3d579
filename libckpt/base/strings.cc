#include "base/strings.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <vector>

namespace ckpt {

std::string quote_string(std::string_view text) { return fmt::format("{:?}", text); }

std::string escape_string(std::string_view text) {
  const std::string quoted = quote_string(text);
  return quoted.substr(1, quoted.size() - 2);
}

std::string to_lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lower;
}

std::string pluralize(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : noun.ends_with('s') ? "es" : "s");
}

std::string format_shape(std::span<const int64_t> shape) {
  return fmt::format("[{}]", fmt::join(shape, ", "));
}

std::string format_ranks(std::span<const int> ranks) {
  std::vector<std::string> runs;
  for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    runs.push_back(first == last ? std::to_string(ranks[first])
                                 : fmt::format("{}-{}", ranks[first], ranks[last]));
  }
  return fmt::format("{} {}", ranks.size() == 1 ? "rank" : "ranks", fmt::join(runs, ", "));
}

std::string format_names(std::span<const std::string> names) {
  const size_t shown = std::min<size_t>(names.size(), 5);
  std::string text = fmt::format("{:?}", fmt::join(names.first(shown), ", "));
  if (shown < names.size()) text += fmt::format(" and {} more", names.size() - shown);
  return text;
}

}  // namespace ckpt
