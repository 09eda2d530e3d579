// Option names in error messages, spelled for the interface through which the core is called.
#pragma once

#include <string>
#include <string_view>

namespace ckpt {

enum class Caller { kCpp, kPython, kCli };

/// The Python extension and the CLI each link their own copy of the core, and set this at startup.
inline Caller current_caller = Caller::kCpp;

/// One piece of text per interface. It is empty for an interface that lacks the option.
struct CallerText {
  std::string_view cpp{};
  std::string_view python{};
  std::string_view cli{};
};

/// Returns the member of `text` for `current_caller`.
inline std::string_view select_for_caller(const CallerText& text) {
  if (current_caller == Caller::kPython) return text.python;
  return current_caller == Caller::kCli ? text.cli : text.cpp;
}

/// Formats an option that C++ and Python both have: `cast=True` or `.cast = true`. Without values,
/// `cast=` or `.cast`.
inline std::string format_option(std::string_view name, std::string_view python_value = {},
                                 std::string_view cpp_value = {}) {
  if (current_caller == Caller::kPython) return std::string(name).append("=").append(python_value);
  return std::string(".").append(name).append(cpp_value.empty() ? "" : " = ").append(cpp_value);
}

}  // namespace ckpt
