// String formatting for messages.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace ckpt {

/// Returns `text` in double quotes, with control characters and invalid UTF-8 escaped.
std::string quote_string(std::string_view text);

/// Like quote_string(), without the quotes.
std::string escape_string(std::string_view text);

/// Changes ASCII letters only.
std::string to_lower_case(std::string_view text);

/// "1 rank", "2 ranks", "2 processes"
std::string pluralize(int64_t count, std::string_view noun);

/// "[3, 5]"
std::string format_shape(std::span<const int64_t> shape);

/// "rank 1" or "ranks 1-3, 7". `ranks` is sorted.
std::string format_ranks(std::span<const int> ranks);

/// Returns the first five names, quoted, and the count of the remaining ones.
std::string format_names(std::span<const std::string> names);

}  // namespace ckpt
