#pragma once

#include <fmt/format.h>

#include <utility>

#include "ckpt/base/error.h"

namespace ckpt {

template <class... Args>
[[noreturn]] void throw_error(ErrorCode code, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(code, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace ckpt
