#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace ckpt {

bool is_utf8(std::string_view text, bool allows_surrogates = false);

void append_utf8(std::string& text, uint32_t code_point);

/// Encodes as %XX each byte of `name` that is in `must_escape`, and each non-ASCII byte if `name`
/// is not valid UTF-8.
std::string percent_encode(std::string_view name, std::string_view must_escape);

}  // namespace ckpt
