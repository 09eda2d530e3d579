// Parallel loops on the process's thread pool.
//
// The pool starts a thread whenever a loop needs one and none is idle, so concurrent loops never
// wait for each other. Idle threads are reused, and exit after a timeout. A forked child starts
// with an empty pool, and no thread is joined at process exit.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "ckpt/base/progress.h"

namespace ckpt {

/// Runs `run_task(task, worker)` for each task in [0, task_count). Tasks start in increasing order,
/// so a task may wait for an earlier one. `worker` is below get_worker_count(), and no two
/// concurrent tasks of the loop share it. The workers have the caller's CPU affinity.
///
/// A loop with a single task, or inside a pool thread, runs on the calling thread. Otherwise the
/// calling thread only calls `on_progress`. The first exception from `run_task` or `on_progress`
/// cancels the tasks that have not started, and is rethrown when the running ones have returned.
void parallel_for(size_t task_count, size_t max_worker_count, const ProgressCallback& on_progress,
                  const std::function<void(size_t task, size_t worker)>& run_task);

/// Returns the number of workers that parallel_for() uses for these arguments on this thread.
size_t get_worker_count(size_t task_count, size_t max_worker_count);

/// Adds `byte_count` to the progress of the innermost loop whose task is running on this thread.
void add_progress(int64_t byte_count);

/// Returns the worker count for a loop that is limited by CPU time or memory bandwidth: the number
/// of CPUs that this thread may run on, up to 16.
size_t get_cpu_worker_count();

/// Removes the first quarter of the CPUs from the affinity mask of the calling thread, which new
/// threads inherit. Does nothing if the mask has fewer than four CPUs.
void restrict_cpu_affinity();

}  // namespace ckpt
