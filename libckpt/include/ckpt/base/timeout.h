#pragma once

#include <chrono>

namespace ckpt {

using Seconds = std::chrono::duration<double>;

/// Returns LIBCKPT_TIMEOUT, or 1800 seconds if it is not set.
Seconds get_default_timeout();

}  // namespace ckpt
