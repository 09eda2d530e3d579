#pragma once

#include <string_view>

#include "base/throw_error.h"

namespace ckpt::pickle {

/// An error in a file's content. The message has no subject, as in "is truncated": the caller that
/// opened the file prepends its path.
class ParseError : public Error {
 public:
  using Error::Error;
  ParseError(ErrorCode code, const std::string& message, const char* custom_hint)
      : Error(code, message), hint(custom_hint) {}

  const char* hint = nullptr;  ///< The suggested fix. Null selects the default for the error code.
};

template <class... Args>
[[noreturn]] void throw_parse_error(ErrorCode code, fmt::format_string<Args...> format,
                                    Args&&... args) {
  throw ParseError(code, fmt::format(format, std::forward<Args>(args)...));
}

[[noreturn]] inline void throw_malformed_file(std::string_view what) {
  throw_parse_error(ErrorCode::kDamaged, "is malformed ({})", what);
}

/// Throws kDamaged with `reason` unless `condition` holds.
inline void require(bool condition, std::string_view what) {
  if (!condition) throw_malformed_file(what);
}

}  // namespace ckpt::pickle
