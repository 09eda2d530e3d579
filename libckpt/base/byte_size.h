#pragma once

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <string>

#include "base/strings.h"
#include "base/throw_error.h"

namespace ckpt {

/// Accepts decimal units ("5GB") and binary units ("5GiB"). Throws kInvalid for any other text.
inline int64_t parse_byte_size(const std::string& text) {
  char* suffix = nullptr;
  double bytes = std::strtod(text.c_str(), &suffix);
  std::string unit = to_lower_case(suffix);
  std::erase(unit, ' ');
  if (unit.ends_with('b')) unit.pop_back();
  const size_t power = unit.empty() ? std::string::npos : std::string_view("kmgt").find(unit[0]);
  if (power != std::string::npos && (unit.size() == 1 || unit.substr(1) == "i")) {
    bytes *= std::pow(unit.size() == 1 ? 1000 : 1024, power + 1);
    unit.clear();
  }
  if (unit.empty() && bytes >= 1 && bytes < 1e18) return std::llround(bytes);
  throw_error(ErrorCode::kInvalid, "{} is not a size. Write it like 5GB, 500MB or 2GiB.",
              quote_string(text));
}

}  // namespace ckpt
