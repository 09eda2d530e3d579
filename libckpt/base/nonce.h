#pragma once

#include <fmt/format.h>

#include <random>
#include <string>

namespace ckpt {

/// Returns 16 random hexadecimal digits.
inline std::string make_nonce() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

}  // namespace ckpt
