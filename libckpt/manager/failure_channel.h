#pragma once

#include <chrono>
#include <functional>
#include <mutex>
#include <optional>
#include <string>

#include "ckpt/distributed/coordinator.h"

namespace ckpt {

/// Tells the other ranks that this rank has failed between two collective calls of a Manager, so
/// that their later calls fail instead of waiting for the timeout. Calls that the failed rank had
/// already started are unaffected. Thread-safe.
///
/// The store keys contain a nonce, because a store can outlive a Manager and a restart of the job.
class FailureChannel {
 public:
  explicit FailureChannel(Group group) : group_(std::move(group)) {}

  /// Registers a collective call. Returns a function to poll during that call, which throws
  /// kInterrupted if a rank failed before starting it. The function must not outlive the channel.
  std::function<void()> begin_call();

  /// A round of `coordinator` in which the ranks agree on the key prefix. Rank 0 passes the
  /// `message` of every rank to `on_messages`.
  void connect(Coordinator& coordinator, std::string message = {},
               const std::function<void(const std::vector<std::string>&)>& on_messages = {});

  /// Returns the prefix for store keys, which is empty until connect() has returned.
  [[nodiscard]] std::string get_key_prefix();

  /// Does nothing unless connect() has returned.
  void publish_failure(const std::string& reason);

 private:
  struct Failure {
    int64_t call_count;  ///< The number of calls that the failed rank had started.
    std::string message;
  };

  void check_peers(int64_t call_index);

  const Group group_;
  std::mutex mutex_;
  std::string key_prefix_;
  int64_t call_count_ = 0;
  std::chrono::steady_clock::time_point next_poll_time_;
  std::optional<Failure> failure_;
};

}  // namespace ckpt
