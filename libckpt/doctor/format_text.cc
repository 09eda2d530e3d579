#include "doctor/format_text.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <span>

#include "base/strings.h"

namespace ckpt::doctor {

std::string format_binary_size(double bytes) {
  if (bytes < 1024) return fmt::format("{:.0f} B", bytes);
  std::string_view units = "KMGTPE";
  for (bytes /= 1024; bytes >= 1024 && units.size() > 1; bytes /= 1024) units.remove_prefix(1);
  return fmt::format("{:.{}f} {}iB", bytes, bytes < 10 ? 1 : 0, units[0]);
}

std::string format_rank_list(std::vector<int> ranks) {
  constexpr size_t kMaxLength = 200;
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  std::string text = format_ranks(ranks);
  if (text.size() <= kMaxLength) return text;
  return fmt::format("{}, ... ({} in all)", text.substr(0, text.rfind(',', kMaxLength)),
                     ranks.size());
}

std::string sanitize_string(const std::string& text) {
  // Quotes and backslashes are ignored here, or each forwarding of `text` would escape them again.
  std::string unquoted = text;
  std::erase_if(unquoted, [](char c) { return c == '"' || c == '\\'; });
  return escape_string(unquoted) == unquoted ? text : escape_string(text);
}

std::string join_truncated(const std::vector<std::string>& items, std::string_view separator,
                           size_t max_count) {
  const size_t shown_count = std::min(items.size(), max_count);
  std::string text = fmt::format("{}", fmt::join(std::span(items).first(shown_count), separator));
  if (shown_count < items.size()) text += fmt::format(" and {} more", items.size() - shown_count);
  return text;
}

}  // namespace ckpt::doctor
