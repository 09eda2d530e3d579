#pragma once

#include <array>
#include <cstdint>

namespace ckpt {

/// While an instance exists, SIGTERM and SIGUSR1 are counted instead of being passed to their
/// previous handlers. A forked child uses the previous handlers, but SIGUSR1 does not kill it.
class StopSignals {
 public:
  StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  ~StopSignals();

  /// Returns whether either signal has been received since construction. Reinstalls a handler that
  /// was reset to SIG_DFL, as Python's `signal` module does when it restores its last handler.
  [[nodiscard]] bool poll_signals() const;
  [[nodiscard]] bool has_received_sigterm() const;

 private:
  std::array<uint64_t, 2> initial_counts_;
};

}  // namespace ckpt
