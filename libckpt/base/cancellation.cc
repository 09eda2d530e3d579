#include "base/cancellation.h"

#include <exception>
#include <utility>

#include "base/environment.h"

namespace ckpt {
namespace {

thread_local const CancellationScope* innermost_scope = nullptr;
void (*default_poll)() = nullptr;

}  // namespace

CancellationScope::CancellationScope(std::function<void()> poll, std::optional<Seconds> timeout)
    : poll_(std::move(poll)), timeout_(timeout), outer_(std::exchange(innermost_scope, this)) {}

CancellationScope::~CancellationScope() { innermost_scope = outer_; }

void set_default_cancellation_poll(void (*poll)()) { default_poll = poll; }

void poll_cancellation() {
  if (innermost_scope != nullptr) {
    innermost_scope->poll_();
  } else if (default_poll != nullptr) {
    default_poll();
  }
}

std::optional<Seconds> get_scope_timeout() {
  if (std::uncaught_exceptions() > 0) return std::chrono::seconds(2);
  return innermost_scope != nullptr ? innermost_scope->timeout_ : std::nullopt;
}

Seconds get_default_timeout() { return get_env_seconds("LIBCKPT_TIMEOUT", 1800); }

Seconds get_call_timeout() {
  const auto timeout = get_scope_timeout();
  return timeout ? *timeout : get_default_timeout();
}

}  // namespace ckpt
