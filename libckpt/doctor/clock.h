#pragma once

#include <algorithm>
#include <chrono>

namespace ckpt::doctor {

using Seconds = std::chrono::duration<double>;
using Time = std::chrono::time_point<std::chrono::steady_clock, Seconds>;

inline Time now() { return std::chrono::steady_clock::now(); }

/// Returns how long a wait may block before it checks for interrupts and `deadline` again.
inline Seconds get_poll_interval(Time deadline) {
  return std::clamp(deadline - now(), Seconds(0), Seconds(0.05));
}

}  // namespace ckpt::doctor
