#pragma once

#include <charconv>
#include <optional>
#include <string>
#include <string_view>

#include "base/strings.h"
#include "ckpt/base/device.h"

namespace ckpt {

/// Converts a user-supplied device name to lower case and removes its spaces.
inline std::string normalize_device_name(std::string text) {
  std::erase(text, ' ');
  return to_lower_case(text);
}

/// Parses "cpu" or "cuda:N". Returns nullopt for any other text.
inline std::optional<Device> parse_device_name(std::string_view text) {
  if (text == "cpu" || text == "cpu:0") return Device::host();
  if (!text.starts_with("cuda:")) return std::nullopt;
  Device device;
  const auto result = std::from_chars(text.begin() + 5, text.end(), device.index);
  return result.ptr == text.end() && device.is_gpu() ? std::optional(device) : std::nullopt;
}

}  // namespace ckpt
