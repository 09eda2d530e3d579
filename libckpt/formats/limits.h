// Limit checks that several formats share.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "ckpt/state/state.h"

namespace ckpt {

/// Throws kInvalid if the tensor `name` has more dimensions than the readers accept.
void check_dimension_count(const TensorInfo& info, const std::string& name);

/// Returns an error message if parsing `value_count` values into about `required_bytes` would
/// exceed the host's available memory or the process's address space limit. The message has no
/// subject: the caller prepends the input's name.
std::optional<std::string> find_memory_shortage(int64_t value_count, int64_t required_bytes);

}  // namespace ckpt
