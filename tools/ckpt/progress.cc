#include "progress.h"

#include <unistd.h>

#include <csignal>
#include <utility>

#include "base/throw_error.h"
#include "output.h"

namespace ckpt::cli {
namespace {

constexpr std::chrono::milliseconds kDisplayDelay(50);

volatile std::sig_atomic_t caught_signal = 0;

}  // namespace

Progress::Progress(std::string activity) : activity_(std::move(activity)) {}

Progress::~Progress() {
  if (is_shown_) std::fputs("\r\033[K", stderr);
  if (caught_signal != 0) std::raise(caught_signal);
}

ProgressCallback Progress::on_progress() {
  return [this, is_terminal = isatty(STDERR_FILENO) != 0](int64_t byte_count) {
    if (caught_signal != 0) throw_error(ErrorCode::kInterrupted, "interrupted.");
    completed_bytes_ += byte_count;
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start_;
    if (!is_terminal || elapsed < kDisplayDelay) return;
    fmt::print(stderr, "\r{}: {:.0f} s, {}\033[K", activity_, elapsed.count(),
               format_size(completed_bytes_));
    is_shown_ = true;
  };
}

void Progress::unwind_on_signals() {
  for (const int number : {SIGINT, SIGTERM}) {
    struct sigaction action{};
    sigaction(number, nullptr, &action);
    if (action.sa_handler == SIG_IGN) continue;
    action.sa_handler = [](int signal) { caught_signal = signal; };
    action.sa_flags = SA_RESTART | SA_RESETHAND;  // A second signal terminates immediately.
    sigaction(number, &action, nullptr);
  }
}

}  // namespace ckpt::cli
