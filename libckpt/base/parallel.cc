#include "base/parallel.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <exception>
#include <list>
#include <mutex>
#include <thread>
#include <utility>

#include "base/cancellation.h"
#include "base/per_process.h"
#include "ckpt/base/error.h"

namespace ckpt {
namespace {

constexpr std::chrono::milliseconds kProgressInterval(50);
constexpr std::chrono::seconds kIdleThreadTimeout(60);

thread_local bool is_pool_thread = false;
thread_local std::atomic<int64_t>* progress_counter = nullptr;

/// Returns the calling thread's CPU affinity, or an empty set if it is unavailable.
cpu_set_t get_thread_affinity() {
  cpu_set_t cpus{};
  sched_getaffinity(0, sizeof cpus, &cpus);
  return cpus;
}

/// The state of one parallel_for() call, which lives on its caller's stack.
class ParallelLoop {
 public:
  ParallelLoop(size_t task_count, const std::function<void(size_t, size_t)>& run_task)
      : task_count_(task_count), run_task_(run_task) {}

  void run_tasks(size_t worker) noexcept {
    std::atomic<int64_t>* outer_counter = std::exchange(progress_counter, &unreported_bytes_);
    cancel_on_exception([&] {
      for (size_t task = next_task_++; task < task_count_; task = next_task_++) {
        run_task_(task, worker);
      }
    });
    progress_counter = outer_counter;
  }

  /// run_tasks() on a pool thread, where poll_cancellation() throws once the loop has failed.
  void run_cancellable_tasks(size_t worker) noexcept {
    const CancellationScope scope(
        [this] {
          needs_cancellation_poll_ = true;
          if (has_failed_) throw Error(ErrorCode::kInterrupted, "the operation was cancelled.");
        },
        timeout_);
    run_tasks(worker);
  }

  void report_progress(const ProgressCallback& on_progress) noexcept {
    if (needs_cancellation_poll_ && !has_failed_) cancel_on_exception(poll_cancellation);
    if (!on_progress || has_failed_) return;
    cancel_on_exception([&] { on_progress(unreported_bytes_.exchange(0)); });
  }

  /// Reports the remaining bytes, and rethrows the first exception. All workers must have returned.
  void finish(const ProgressCallback& on_progress) {
    if (unreported_bytes_ > 0) report_progress(on_progress);
    if (error_) std::rethrow_exception(error_);
  }

 private:
  void cancel_on_exception(const auto& action) {
    try {
      action();
    } catch (...) {
      next_task_ = task_count_;
      if (!has_failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  size_t task_count_;
  const std::function<void(size_t, size_t)>& run_task_;
  std::atomic<size_t> next_task_ = 0;
  std::atomic<int64_t> unreported_bytes_ = 0;
  std::atomic<bool> has_failed_ = false;
  std::exception_ptr error_;
  // Set by a task that blocks on the network. Other loops are cancelled only by `on_progress`.
  std::atomic<bool> needs_cancellation_poll_ = false;
  std::optional<std::chrono::duration<double>> timeout_ = get_scope_timeout();
};

class ThreadPool {
 public:
  /// Runs `loop` on `worker_count` threads, and reports its progress until they have returned.
  void run_loop(ParallelLoop& loop, size_t worker_count, const ProgressCallback& on_progress) {
    Job job{loop, worker_count, get_thread_affinity()};
    std::unique_lock lock(mutex_);
    for (; idle_thread_count_ < worker_count; ++idle_thread_count_) {
      std::thread(&ThreadPool::run_thread, this).detach();
    }
    jobs_.push_back(&job);
    idle_thread_count_ -= worker_count;
    for (size_t i = 0; i < worker_count; ++i) job_added_.notify_one();
    const auto has_finished = [&] { return job.finished_count == worker_count; };
    while (!job.finished.wait_for(lock, kProgressInterval, has_finished)) {
      lock.unlock();
      loop.report_progress(on_progress);
      lock.lock();
    }
  }

 private:
  struct Job {
    ParallelLoop& loop;
    size_t worker_count;
    cpu_set_t affinity;
    size_t started_count = 0;
    size_t finished_count = 0;
    std::condition_variable finished{};
  };

  // A pool thread outlives the call that started it, so it must not receive the program's signals.
  static void block_asynchronous_signals() {
    sigset_t signals;
    sigfillset(&signals);
    for (const int number : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS, SIGPROF}) {
      sigdelset(&signals, number);
    }
    pthread_sigmask(SIG_SETMASK, &signals, nullptr);
  }

  void run_thread() {
    is_pool_thread = true;
    block_asynchronous_signals();
    pthread_setname_np(pthread_self(), "libckpt-worker");
    std::unique_lock lock(mutex_);
    while (job_added_.wait_for(lock, kIdleThreadTimeout, [&] { return !jobs_.empty(); })) {
      Job& job = *jobs_.front();
      const size_t worker = job.started_count++;
      if (job.started_count == job.worker_count) jobs_.pop_front();
      lock.unlock();
      const cpu_set_t affinity = get_thread_affinity();
      if (!CPU_EQUAL(&affinity, &job.affinity)) {
        sched_setaffinity(0, sizeof job.affinity, &job.affinity);
      }
      job.loop.run_cancellable_tasks(worker);
      lock.lock();
      ++idle_thread_count_;
      if (++job.finished_count == job.worker_count) job.finished.notify_one();
    }
    --idle_thread_count_;
  }

  std::mutex mutex_;
  std::condition_variable job_added_;
  std::list<Job*> jobs_;          // The jobs with workers that have not started.
  size_t idle_thread_count_ = 0;  // Excludes the threads reserved for `jobs_`.
};

}  // namespace

size_t get_worker_count(size_t task_count, size_t max_worker_count) {
  return is_pool_thread ? 1 : std::max<size_t>(std::min(task_count, max_worker_count), 1);
}

void parallel_for(size_t task_count, size_t max_worker_count, const ProgressCallback& on_progress,
                  const std::function<void(size_t task, size_t worker)>& run_task) {
  ParallelLoop loop(task_count, run_task);
  if (task_count <= 1 || is_pool_thread) {
    loop.run_tasks(0);
  } else {
    get_process_singleton<ThreadPool>().run_loop(
        loop, get_worker_count(task_count, max_worker_count), on_progress);
  }
  loop.finish(on_progress);
}

void add_progress(int64_t byte_count) {
  if (progress_counter != nullptr) *progress_counter += byte_count;
}

size_t get_cpu_worker_count() {
  constexpr size_t kMaxCount = 16;  // More threads do not increase memory bandwidth.
  const cpu_set_t cpus = get_thread_affinity();
  const auto cpu_count = static_cast<size_t>(CPU_COUNT(&cpus));
  return cpu_count == 0 ? kMaxCount : std::min(cpu_count, kMaxCount);
}

void restrict_cpu_affinity() {
  cpu_set_t cpus = get_thread_affinity();
  if (CPU_COUNT(&cpus) == 0) return;
  for (int cpu = 0, remaining_count = CPU_COUNT(&cpus) / 4; remaining_count > 0; ++cpu) {
    if (CPU_ISSET(cpu, &cpus)) --remaining_count;
    CPU_CLR(cpu, &cpus);
  }
  sched_setaffinity(0, sizeof cpus, &cpus);
}

}  // namespace ckpt
