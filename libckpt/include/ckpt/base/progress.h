#pragma once

#include <cstdint>
#include <functional>

namespace ckpt {

/// Called on the thread that started an operation, many times a second while the operation runs.
/// `byte_count` is the number of bytes completed since the previous call, and may be zero. An
/// exception thrown by the callback cancels the operation. The callback may be empty.
using ProgressCallback = std::function<void(int64_t byte_count)>;

}  // namespace ckpt
