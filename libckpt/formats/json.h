// Converts between JSON and Node trees, preserving key order.
#pragma once

#include <string>
#include <string_view>

#include "ckpt/state/node.h"

namespace ckpt {

inline constexpr int64_t kMaxJsonValues = 16'000'000;

/// Skips a byte order mark. Throws kDamaged for invalid JSON or a duplicate key, and kInvalid if a
/// limit is exceeded. The message has no subject: the caller prepends the input's name.
/// The limits on values and array items are checked before any value is allocated.
Node parse_json(std::string_view text, int max_depth, int64_t max_array_size = kMaxJsonValues);

/// Throws kInvalid if parse_json() would reject the output of serialize_json(value) for its depth
/// or its number of values. `subject` names the content in the message.
void check_json_limits(const Node& value, int max_depth, std::string_view subject);

/// Serializes a tree of the kinds that parse_json() returns. Objects nested less than
/// `multiline_depth` levels get one line per entry.
std::string serialize_json(const Node& value, int multiline_depth = 0);

}  // namespace ckpt
