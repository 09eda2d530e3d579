#include "distributed/launch/host_list.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

namespace ckpt {
namespace {

using Names = std::vector<std::string>;

constexpr size_t kMaxHostCount = 1 << 16;
constexpr size_t kMaxHostNameLength = 255;

// Expands a list of ranges such as "07-09,11". Returns an empty list if it is malformed.
Names expand_ranges(std::string_view text) {
  Names numbers;
  for (const char* position = text.begin(); position != text.end();) {
    int first = -1;
    const char* end = std::from_chars(position, text.end(), first).ptr;
    const size_t width = end - position;
    int last = first;
    if (end != text.end() && *end == '-') end = std::from_chars(end + 1, text.end(), last).ptr;
    if (first < 0 || last < first || width > 10 ||
        numbers.size() + (last - first) >= kMaxHostCount) {
      return {};
    }
    for (int64_t n = first; n <= last; ++n) numbers.push_back(fmt::format("{:0{}}", n, width));
    position = end != text.end() && *end == ',' ? end + 1 : end;
  }
  return numbers;
}

}  // namespace

Names expand_host_list(std::string_view list) {
  Names hosts;
  while (!list.empty()) {
    Names names{""};
    while (!list.empty() && list[0] != ',' && list[0] != ' ') {
      const bool is_range = list[0] == '[';
      const size_t end = std::min(list.find_first_of(is_range ? "]" : "[, "), list.size());
      if (is_range && end == list.size()) return {};
      const Names parts = is_range ? expand_ranges(list.substr(1, end - 1))
                                   : Names{std::string(list.substr(0, end))};
      list.remove_prefix(is_range ? end + 1 : end);
      if (parts.empty() || hosts.size() + names.size() * parts.size() > kMaxHostCount ||
          names[0].size() + parts[0].size() > kMaxHostNameLength) {
        return {};
      }
      Names extended_names;
      for (const std::string& name : names) {
        for (const std::string& part : parts) extended_names.push_back(name + part);
      }
      names = std::move(extended_names);
    }
    if (!names[0].empty()) hosts.append_range(names);
    if (!list.empty()) list.remove_prefix(1);
  }
  return hosts;
}

}  // namespace ckpt
