#include "checkpoint/background_job.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "base/per_process.h"
#include "base/throw_error.h"

namespace ckpt {
namespace {

using Job = PendingSave::Job;

struct CurrentJob {
  std::mutex mutex;
  std::shared_ptr<Job> job;
};

// A thread_local, because exit() destroys those before the static objects that a save may use.
struct WaitAtExit {
  ~WaitAtExit() {
    try {
      if (gettid() == getpid()) wait_for_background_save();
    } catch (const std::exception&) {  // An interrupt, which report_error_at_exit() also receives.
    }
  }
};

void report_error_at_exit(int status, void* /*argument*/) {
  try {
    Job::wait_and_rethrow_current();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "libckpt: %s\n", error.what());
    std::fflush(nullptr);
    if (status == 0) _exit(1);
  }
}

}  // namespace

std::shared_ptr<Job> Job::get_current() {
  auto& current = get_process_singleton<CurrentJob>();
  const std::lock_guard guard(current.mutex);
  if (!current.job) return nullptr;
  const std::lock_guard job_guard(current.job->mutex_);
  const Job& job = *current.job;
  return job.stage_ == Stage::kEnded && (!job.error_ || job.is_error_reported_) ? nullptr
                                                                                : current.job;
}

void Job::set_current(std::shared_ptr<Job> job) {
  thread_local const WaitAtExit wait_at_exit;
  [[maybe_unused]] static const int registered = on_exit(report_error_at_exit, nullptr);
  auto& current = get_process_singleton<CurrentJob>();
  const std::lock_guard guard(current.mutex);
  current.job = std::move(job);
}

void Job::wait_and_rethrow_current() {
  if (const std::shared_ptr<Job> job = get_current()) job->wait_and_rethrow();
}

void Job::wait_and_rethrow() {
  if (getpid() != pid_) return;  // The job belongs to the parent of this forked process.
  wait_until_ended();
  if (const std::optional<Error> error = take_error(); error && !is_result_called_) {
    throw_error(error->code(), "an earlier background save failed: {}", error->what());
  }
}

void Job::retain_tensors(SaveInput& input) {
  const std::lock_guard guard(tensors_mutex_);
  find_changed_ = std::exchange(input.find_changed, {});
  owner_ = std::move(input.owner);
}

std::optional<TensorId> Job::release_tensors() {
  const std::lock_guard guard(tensors_mutex_);
  if (find_changed_) changed_tensor_ = std::exchange(find_changed_, {})();
  owner_.reset();
  return changed_tensor_;
}

void Job::set_stage(Stage stage) {
  const std::lock_guard guard(mutex_);
  stage_ = stage;
  stage_changed_.notify_all();
}

void Job::set_copied() { set_stage(Stage::kWriting); }

void Job::set_ended(std::optional<Error> error) {
  error_ = std::move(error);  // Other threads read it only after they observe kEnded.
  set_stage(Stage::kEnded);
}

void Job::cancel() {
  is_cancelled_ = true;
  std::unique_lock lock(mutex_);
  stage_changed_.wait(lock, [&] { return stage_ == Stage::kEnded; });
}

bool Job::wait_for_stage(Stage stage, Seconds timeout) {
  constexpr Seconds kPollInterval{0.05};
  if (getpid() != pid_) {
    throw_error(ErrorCode::kInvalid,
                "this save belongs to the process that started it. Wait for it there.");
  }
  for (;; timeout -= kPollInterval) {
    std::unique_lock lock(mutex_);
    if (stage_changed_.wait_for(lock, std::min(timeout, kPollInterval),
                                [&] { return stage_ >= stage; })) {
      return true;
    }
    if (timeout <= kPollInterval) return false;
    lock.unlock();
    if (interrupt_) interrupt_();
  }
}

bool Job::wait_until_ended(Seconds timeout) { return wait_for_stage(Stage::kEnded, timeout); }

void Job::wait_until_copied() { wait_for_stage(Stage::kWriting, Seconds::max()); }

std::optional<Error> Job::take_error() {
  const std::lock_guard guard(mutex_);
  is_error_reported_ = true;
  return error_;
}

bool PendingSave::wait_for(Seconds timeout) const { return job_->wait_until_ended(timeout); }

void PendingSave::result() const {
  job_->wait_until_ended();
  job_->mark_result_called();
  if (const std::optional<Error> error = job_->take_error()) throw Error(*error);
}

void PendingSave::wait_copied() const {
  job_->wait_until_copied();
  job_->release_tensors();
}

std::optional<PendingSave> get_background_save() {
  std::shared_ptr<Job> job = Job::get_current();
  return job ? std::optional(PendingSave(std::move(job))) : std::nullopt;
}

void wait_for_background_save() {
  if (const std::shared_ptr<Job> job = Job::get_current()) job->wait_until_ended();
}

void cancel_background_save() {
  if (const std::shared_ptr<Job> job = Job::get_current()) job->cancel();
}

}  // namespace ckpt
