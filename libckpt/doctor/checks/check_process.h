// Checks that may hang or crash, or that must not initialize CUDA here, run in a child process.
#pragma once

#include <functional>

#include "base/subprocess.h"
#include "doctor/clock.h"
#include "doctor/messages.h"

namespace ckpt::doctor {

/// A Subprocess whose messages are StepResults. An exception in `body` is sent as kFailed.
class CheckProcess : public Subprocess {
 public:
  CheckProcess(const std::function<void(const Channel&)>& body, std::function<void()> interrupt);

  /// Returns the next result: kStalled at `deadline`, and kFailed with the cause in `text` if the
  /// child threw or crashed.
  StepResult receive_result(Time deadline);
};

/// Runs `step` in a CheckProcess and returns its result.
StepResult run_in_subprocess(const std::function<StepResult()>& step, Time deadline,
                             const std::function<void()>& interrupt);

}  // namespace ckpt::doctor
