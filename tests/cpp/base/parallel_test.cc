#include "base/parallel.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <latch>
#include <mutex>
#include <set>
#include <stdexcept>
#include <thread>
#include <vector>

namespace ckpt::test {
namespace {

/// Runs one task on each of `thread_count` pool threads at once, and returns their ids.
std::set<pid_t> run_on_pool_threads(int thread_count, const std::function<void()>& task = [] {}) {
  std::latch all_started(thread_count);
  std::mutex mutex;
  std::set<pid_t> thread_ids;
  parallel_for(thread_count, thread_count, {}, [&](size_t, size_t) {
    all_started.arrive_and_wait();
    task();
    const std::lock_guard guard(mutex);
    thread_ids.insert(gettid());
  });
  return thread_ids;
}

/// Runs `body` in a forked child that then calls exit(). Returns true if the child succeeded.
bool run_in_forked_child(const std::function<bool()>& body) {
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    std::exit(body() ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

TEST(ParallelFor, RunsEachTaskOnceOnAnExclusiveWorker) {
  std::vector<std::atomic<int>> run_counts(1000);
  std::vector<std::atomic<bool>> is_busy(7);
  parallel_for(run_counts.size(), is_busy.size(), {}, [&](size_t task, size_t worker) {
    EXPECT_FALSE(is_busy.at(worker).exchange(true));
    ++run_counts[task];
    is_busy[worker] = false;
  });
  for (const std::atomic<int>& count : run_counts) EXPECT_EQ(count, 1);
}

TEST(ParallelFor, SingleTaskRunsOnCallingThread) {
  EXPECT_EQ(run_on_pool_threads(1), std::set{gettid()});
}

TEST(ParallelFor, NestedLoopRunsOnItsParentsThread) {
  run_on_pool_threads(4, [] {
    const pid_t parent_id = gettid();
    int task_count = 0;
    parallel_for(10, 10, {}, [&](size_t, size_t worker) {
      EXPECT_EQ(gettid(), parent_id);
      EXPECT_EQ(worker, 0);
      ++task_count;
    });
    EXPECT_EQ(task_count, 10);
  });
}

TEST(ParallelFor, ConcurrentLoopsDoNotWaitForEachOther) {
  std::latch all_started(80);
  std::atomic<int> finished_count = 0;
  const auto run_loop = [&] {
    run_on_pool_threads(40, [&] {
      all_started.arrive_and_wait();
      ++finished_count;
    });
  };
  std::jthread other(run_loop);
  run_loop();
  other.join();
  EXPECT_EQ(finished_count, 80);
}

TEST(ParallelFor, TaskExceptionCancelsRemainingTasks) {
  std::atomic<int> started_count = 0;
  const auto throw_error = [&](size_t, size_t) {
    ++started_count;
    throw std::runtime_error("task failed");
  };
  EXPECT_THROW(parallel_for(1000, 4, {}, throw_error), std::runtime_error);
  EXPECT_LE(started_count, 4);
}

TEST(ParallelFor, ProgressExceptionCancelsAndWaitsForRunningTasks) {
  std::atomic<int> running_count = 0;
  const auto cancel = [](int64_t) { throw std::runtime_error("cancelled"); };
  const auto sleep_briefly = [&](size_t, size_t) {
    ++running_count;
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    --running_count;
  };
  EXPECT_THROW(parallel_for(SIZE_MAX / 2, 4, cancel, sleep_briefly), std::runtime_error);
  EXPECT_EQ(running_count, 0);
}

TEST(ParallelFor, ProgressSumsToTheOutermostLoopsBytesOnCallingThread) {
  for (const int task_count : {1, 100}) {
    int64_t total_bytes = 0;
    const auto count_bytes = [&, caller_id = gettid()](int64_t byte_count) {
      EXPECT_EQ(gettid(), caller_id);
      total_bytes += byte_count;
    };
    parallel_for(task_count, 4, count_bytes, [](size_t, size_t) {
      parallel_for(2, 2, {}, [](size_t, size_t) { add_progress(1000); });
      add_progress(3);
    });
    EXPECT_EQ(total_bytes, 3 * task_count);
  }
}

TEST(ThreadPool, WorkersFollowEachCallersAffinity) {
  const auto expect_callers_affinity = [] {
    const size_t expected_count = get_cpu_worker_count();
    run_on_pool_threads(100, [&] { EXPECT_EQ(get_cpu_worker_count(), expected_count); });
  };
  expect_callers_affinity();
  std::jthread([&] {
    cpu_set_t cpus{};
    CPU_SET(sched_getcpu(), &cpus);
    ASSERT_EQ(sched_setaffinity(0, sizeof cpus, &cpus), 0);
    expect_callers_affinity();
  }).join();
  expect_callers_affinity();
}

TEST(ThreadPool, WorkersBlockTerminationSignals) {
  run_on_pool_threads(2, [] {
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
    EXPECT_TRUE(sigismember(&blocked, SIGINT) && sigismember(&blocked, SIGTERM));
  });
}

TEST(ThreadPool, ChildForkedDuringALoopReusesItsOwnThreadsAndExits) {
  std::jthread parent_loop([](const std::stop_token& stop) {
    while (!stop.stop_requested()) run_on_pool_threads(4);
  });
  for (int i = 0; i < 5; ++i) {
    EXPECT_TRUE(run_in_forked_child([] {
      const std::set<pid_t> thread_ids = run_on_pool_threads(4);
      return run_on_pool_threads(4) == thread_ids;
    }));
  }
}

}  // namespace
}  // namespace ckpt::test
