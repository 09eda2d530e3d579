// Lets code that blocks deep inside a call, such as a network request, observe Ctrl-C, the failure
// of another rank, and the call's timeout.
#pragma once

#include <functional>
#include <optional>

#include "ckpt/base/timeout.h"

namespace ckpt {

/// Applies to the constructing thread until it is destroyed. Scopes nest; the innermost one
/// applies.
class CancellationScope {
 public:
  /// `poll` throws if the call is to be cancelled. An empty `timeout` selects the default.
  CancellationScope(std::function<void()> poll, std::optional<Seconds> timeout);
  CancellationScope(const CancellationScope&) = delete;
  CancellationScope& operator=(const CancellationScope&) = delete;
  ~CancellationScope();

 private:
  friend void poll_cancellation();
  friend std::optional<Seconds> get_scope_timeout();

  std::function<void()> poll_;
  std::optional<Seconds> timeout_;
  const CancellationScope* outer_;
};

/// Sets the function that poll_cancellation() calls on a thread that has no scope.
void set_default_cancellation_poll(void (*poll)());

/// Throws if the calling thread's call has been cancelled.
void poll_cancellation();

/// Returns the timeout of the calling thread's scope. While an exception propagates it returns 2
/// seconds, so that cleanup does not delay the error.
std::optional<Seconds> get_scope_timeout();

/// Returns get_scope_timeout(), or else get_default_timeout().
Seconds get_call_timeout();

}  // namespace ckpt
