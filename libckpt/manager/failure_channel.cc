// The key "<prefix>failure" holds "<call count>\n<message>" of the rank that failed earliest.
#include "manager/failure_channel.h"

#include <utility>

#include "base/nonce.h"
#include "base/throw_error.h"

namespace ckpt {

std::function<void()> FailureChannel::begin_call() {
  const std::lock_guard guard(mutex_);
  return [this, call_index = call_count_++] { check_peers(call_index); };
}

void FailureChannel::connect(
    Coordinator& coordinator, std::string message,
    const std::function<void(const std::vector<std::string>&)>& on_messages) {
  std::string key_prefix =
      coordinator.exchange(std::move(message), [&](const std::vector<std::string>& messages) {
        if (on_messages) on_messages(messages);
        const std::string existing = get_key_prefix();
        return std::vector{existing.empty() ? fmt::format("libckpt/manager/{}/", make_nonce())
                                            : existing};
      });
  const std::lock_guard guard(mutex_);
  key_prefix_ = std::move(key_prefix);
}

std::string FailureChannel::get_key_prefix() {
  const std::lock_guard guard(mutex_);
  return key_prefix_;
}

void FailureChannel::publish_failure(const std::string& reason) {
  std::unique_lock lock(mutex_);
  if (group_.size == 1 || key_prefix_.empty()) return;
  const std::string key = key_prefix_ + "failure";
  const int64_t call_count = call_count_;
  lock.unlock();
  const std::string value = fmt::format("{}\nrank {} closed its Manager after an exception: {}",
                                        call_count, group_.rank, reason);
  if (std::stoll(group_.store->set_once(key, value)) > call_count) group_.store->set(key, value);
}

void FailureChannel::check_peers(int64_t call_index) {
  constexpr std::chrono::milliseconds kPollInterval{250};
  std::unique_lock lock(mutex_);
  if (group_.size == 1 || key_prefix_.empty()) return;
  if (const auto now = std::chrono::steady_clock::now(); now >= next_poll_time_) {
    next_poll_time_ = now + kPollInterval;
    const std::string key = key_prefix_ + "failure";
    lock.unlock();  // The store of an adapter can take other locks, such as the GIL.
    const std::optional<std::string> value = group_.store->get(key);
    lock.lock();
    if (value) failure_ = {std::stoll(*value), value->substr(value->find('\n') + 1)};
  }
  if (failure_ && call_index >= failure_->call_count) {
    throw Error(ErrorCode::kInterrupted, failure_->message);
  }
}

}  // namespace ckpt
