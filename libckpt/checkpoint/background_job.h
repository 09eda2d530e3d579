#pragma once

#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>

#include "ckpt/checkpoint/save_async.h"

namespace ckpt {

/// The state shared between the thread of a background save and the threads that wait for it.
class PendingSave::Job {
 public:
  explicit Job(std::function<void()> interrupt) : interrupt_(std::move(interrupt)) {}

  /// Returns the last job of this process if it is running or has an unreported error, else null.
  static std::shared_ptr<Job> get_current();
  static void set_current(std::shared_ptr<Job> job);

  /// Waits for the current job, and throws its error if that is unreported.
  static void wait_and_rethrow_current();

  /// Waits for this job and throws its error, unless result() has already thrown it.
  void wait_and_rethrow();

  /// Takes `input.owner` and `input.find_changed`, and keeps them until release_tensors().
  void retain_tensors(SaveInput& input);

  /// Releases the source tensors. Returns an overlapped tensor that had changed by the first call.
  std::optional<TensorId> release_tensors();

  void set_copied();
  void set_ended(std::optional<Error> error);

  void cancel();
  [[nodiscard]] bool is_cancelled() const { return is_cancelled_; }

  bool wait_until_ended(Seconds timeout = Seconds::max());
  void wait_until_copied();

  /// Returns the error of the job, if any, and marks it as reported.
  std::optional<Error> take_error();
  void mark_result_called() { is_result_called_ = true; }

 private:
  enum class Stage { kCopying, kWriting, kEnded };

  bool wait_for_stage(Stage stage, Seconds timeout);
  void set_stage(Stage stage);

  const pid_t pid_ = getpid();
  const std::function<void()> interrupt_;
  std::atomic<bool> is_cancelled_ = false;
  std::atomic<bool> is_result_called_ = false;

  std::mutex mutex_;
  std::condition_variable stage_changed_;
  Stage stage_ = Stage::kCopying;
  std::optional<Error> error_;
  bool is_error_reported_ = false;

  // Separate from `mutex_`, because the callbacks of an adapter can take other locks.
  std::mutex tensors_mutex_;
  std::function<std::optional<TensorId>()> find_changed_;
  std::shared_ptr<const void> owner_;
  std::optional<TensorId> changed_tensor_;
};

}  // namespace ckpt
