#include "doctor/checks/check_process.h"

#include <fmt/format.h>

#include <utility>

namespace ckpt::doctor {

CheckProcess::CheckProcess(const std::function<void(const Channel&)>& body,
                           std::function<void()> interrupt)
    : Subprocess(
          [&](const Channel& parent) {
            try {
              body(parent);
            } catch (const std::exception& error) {
              parent.send(encode(StepResult{.state = StepResult::kFailed,
                                            .text = std::string(error.what()).substr(0, 1000)}));
            }
          },
          std::move(interrupt)) {}

StepResult CheckProcess::receive_result(Time deadline) {
  const std::optional<std::string> message = receive(deadline);
  if (!message && !has_exited()) return {.state = StepResult::kStalled};
  if (auto result = message ? decode<StepResult>(*message) : std::nullopt) return *result;
  return {.state = StepResult::kFailed,
          .text = fmt::format("the checking process ended ({}).",
                              message ? "invalid result" : format_exit_status())};
}

StepResult run_in_subprocess(const std::function<StepResult()>& step, Time deadline,
                             const std::function<void()>& interrupt) {
  return CheckProcess([&](const Subprocess::Channel& parent) { parent.send(encode(step())); },
                      interrupt)
      .receive_result(deadline);
}

}  // namespace ckpt::doctor
