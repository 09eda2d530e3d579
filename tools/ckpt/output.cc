#include "output.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "base/throw_error.h"

namespace ckpt::cli {

std::string format_size(int64_t bytes) {
  if (bytes < 1000) return fmt::format("{} B", bytes);
  auto size = static_cast<double>(bytes) / 1000;
  std::string_view units = "kMGTPE";
  for (; size >= 999.95; size /= 1000) units.remove_prefix(1);
  return fmt::format("{:.1f} {}B", size, units[0]);
}

std::vector<std::string> list_device_names(std::span<const Device> devices) {
  std::vector<std::string> names;
  names.reserve(devices.size());
  for (const Device device : devices) names.push_back(device.name());
  return names;
}

std::string format_devices(const std::vector<Device>& devices) {
  const auto shown_devices = std::span(devices).first(std::min<size_t>(devices.size(), 8));
  return fmt::format("{}{}", fmt::join(list_device_names(shown_devices), ","),
                     shown_devices.size() < devices.size() ? ",..." : "");
}

void print_table(const std::vector<std::vector<std::string>>& rows) {
  constexpr size_t kMaxColumnWidth = 72;
  std::vector<size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i + 1 < row.size(); ++i) {
      widths[i] = std::max(widths[i], std::min(row[i].size(), kMaxColumnWidth));
    }
  }
  for (const auto& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) line += fmt::format("{:{}}  ", row[i], widths[i]);
    fmt::print("{}\n", line.substr(0, line.find_last_not_of(' ') + 1));
  }
}

void print_json(const Json& json) {
  fmt::print("{}\n", json.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace));
}

void print_error(std::string_view message, bool json) {
  fmt::print(stderr, "ckpt: {}\n", message);
  if (json && std::ferror(stdout) == 0) print_json({{"ok", false}, {"errors", {message}}});
}

void flush_output() {
  if (std::fflush(stdout) != 0) throw_error(ErrorCode::kIo, "cannot write to standard output.");
}

}  // namespace ckpt::cli
