#include "base/environment.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <string_view>

#include "base/strings.h"
#include "base/throw_error.h"

namespace ckpt {

std::string get_env_string(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

OptionalEnvInt get_env_int(const char* name) {
  const std::string value = get_env_string(name);
  if (value.empty()) return std::nullopt;
  // torch parses these variables with Python's int(), which allows surrounding whitespace.
  constexpr std::string_view kSpace = " \t\r\n";
  std::string_view text = value;
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  int number = -1;
  text.remove_prefix(std::from_chars(text.begin(), text.end(), number).ptr - text.begin());
  if (number < 0 || text.find_first_not_of(kSpace) != std::string_view::npos) {
    throw_error(ErrorCode::kInvalid, "{} is {}. Set it to a non-negative integer, or unset it.",
                name, quote_string(value));
  }
  return EnvInt{number, name};
}

std::chrono::duration<double> get_env_seconds(const char* name, double fallback) {
  const std::string value = get_env_string(name);
  if (value.empty()) return std::chrono::duration<double>(fallback);
  char* end = nullptr;
  const double seconds = std::strtod(value.c_str(), &end);
  if (*end != '\0' || !(seconds > 0)) {
    throw_error(ErrorCode::kInvalid, "{} is {}. Set it to a number of seconds above 0.", name,
                quote_string(value));
  }
  return std::chrono::duration<double>(seconds);
}

}  // namespace ckpt
