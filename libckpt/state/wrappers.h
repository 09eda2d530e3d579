// The levels that wrappers such as DDP and torch.compile add to the keys of a state dict.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace ckpt {

/// Splits a dotted key at each '.'.
std::vector<std::string_view> split_levels(std::string_view key);

/// Returns true if a wrapper gives its module this name. A regular submodule may have it too.
bool is_wrapper_level(std::string_view level);

/// Returns the dotted `key` without wrapper levels. The last level is always kept.
std::string strip_wrappers(std::string_view key);

}  // namespace ckpt
