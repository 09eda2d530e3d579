#include "checkpoint/background_save.h"

#include <algorithm>
#include <future>
#include <set>
#include <thread>

#include "base/caller.h"
#include "base/parallel.h"
#include "base/per_process.h"
#include "base/strings.h"
#include "base/throw_error.h"
#include "checkpoint/background_job.h"
#include "checkpoint/filter_state.h"
#include "checkpoint/nan_scan.h"
#include "device/host/host_memory.h"
#include "device/snapshot.h"
#include "device/transfer_worker.h"
#include "distributed/launch/launch.h"
#include "state/names.h"
#include "state/optimizer.h"

namespace ckpt {
namespace {

using Job = PendingSave::Job;

/// Serializes the start of background saves, and rejects reentrant calls.
class SaveStartLock {
 public:
  SaveStartLock() {
    if (is_held_by_this_thread) {
      throw_error(
          ErrorCode::kInvalid,
          "a save was started from within another, as by a signal handler. Have the handler set "
          "a flag and save in the training loop, or use Manager.should_stop().");
    }
    get_process_singleton<ProcessMutex>().mutex.lock();
    is_held_by_this_thread = true;
  }
  SaveStartLock(const SaveStartLock&) = delete;
  SaveStartLock& operator=(const SaveStartLock&) = delete;
  ~SaveStartLock() {
    is_held_by_this_thread = false;
    get_process_singleton<ProcessMutex>().mutex.unlock();
  }

 private:
  struct ProcessMutex {
    std::mutex mutex;
  };
  static inline thread_local bool is_held_by_this_thread = false;
};

thread_local bool is_background_thread = false;

std::string find_tensor_name(TensorId id, const Node& node, const std::string& name) {
  if (node.kind == Kind::kTensor && node.number == id) return name;
  for (const Child& child : list_named_children(node, name)) {
    if (std::string child_name = find_tensor_name(id, *child.value, child.name);
        !child_name.empty())
      return child_name;
  }
  return {};
}

// Sets `is_stored` for the tensors that a save writes. It does not write an optimizer's parameters
// unless the state also contains them elsewhere, or annotate() cannot replace the list of them.
void mark_stored_tensors(const Node& node, std::vector<bool>& is_stored) {
  if (node.kind == Kind::kTensor) is_stored.at(node.number) = true;
  const Node* parameters =
      is_optimizer_dict(node) ? node.find(Node::attribute(optimizer_key::kParameters)) : nullptr;
  const auto is_tensor = [](const Node& item) { return item.kind == Kind::kTensor; };
  for (const Node& child : node.children) {
    if (&child == parameters && std::ranges::all_of(child.children, is_tensor)) continue;
    mark_stored_tensors(child, is_stored);
  }
}

std::vector<bool> find_stored_tensors(const State& state) {
  std::vector<bool> is_stored(state.tensors.size());
  mark_stored_tensors(state.tree, is_stored);
  return is_stored;
}

/// Keeps the tensors that are not written out of the snapshot.
void remove_unstored_views(State& state) {
  const std::vector<bool> is_stored = find_stored_tensors(state);
  for (size_t id = 0; id < is_stored.size(); ++id) {
    if (!is_stored[id]) state.tensors[id].views.clear();
  }
}

/// The resources of the background thread. Destroyed before the job is marked as ended, so that no
/// adapter callback runs after a wait for the job returns.
struct BackgroundSaveTask {
  std::shared_ptr<Job> job;
  Path path;
  Storage& storage;
  std::function<void(const std::string&)> log;
  std::unique_ptr<Coordinator> coordinator{};
  BackgroundWork work{};
  std::unique_ptr<Snapshot> snapshot{};
  GlobUsage glob_usage{};

  void run() {
    // The destructors of these futures join their threads.
    std::future<void> pinning;
    std::future<std::optional<TensorId>> nan_scan;
    if (snapshot) {
      // A GPU is idle whenever the thread that launches its kernels waits for a CPU.
      if (snapshot->has_gpu_tensors()) restrict_cpu_affinity();
      coordinator->run_or_abort([&] {
        snapshot->copy_deferred();
        job->set_copied();
        snapshot->drain();
        if (snapshot->needs_pinning()) {
          pinning = std::async(std::launch::async, &Snapshot::pin, snapshot.get());
        }
      });
    }
    coordinator->run_or_abort(
        [&] { check_filter_on_all_ranks(work.input.filter, glob_usage, *coordinator); });
    if (work.on_nan_scan) coordinator->run_or_abort([&] { nan_scan = start_nan_scan(); });
    work.hooks.before_commit = [&](const State& state) {
      const std::optional<TensorId> nan_tensor = nan_scan.valid() ? nan_scan.get() : std::nullopt;
      // Checked after the write, because a version counter increments only when an operation ends.
      if (const std::optional<TensorId> changed = job->release_tensors()) {
        throw_error(
            ErrorCode::kInvalid,
            "{} changed while the save to {} was copying it, so nothing was saved. With {}, call "
            "wait_copied() before parameters or optimizer state change. Only Python's optimizers "
            "call it automatically.",
            format_entry_name(find_tensor_name(*changed, state.tree, "")),
            quote_string(path.native()),
            select_for_caller({.cpp = "`overlap`", .python = "overlap=True"}));
      }
      if (!work.on_nan_scan) return;
      work.on_nan_scan(
          *coordinator,
          nan_tensor ? to_nonempty_name(find_tensor_name(*nan_tensor, state.tree, "")) : "");
    };
    run_save(std::move(work.input.state), path, *coordinator, work.options.save, storage,
             work.hooks);
    if (work.on_success) work.on_success();
  }

  // A snapshot is scanned by one thread during the write. Without a snapshot the tensors may be on
  // a GPU, so all transfer workers scan them after the write.
  std::future<std::optional<TensorId>> start_nan_scan() {
    const State& state = work.input.state;
    const bool is_concurrent = snapshot != nullptr;
    return std::async(
        is_concurrent ? std::launch::async : std::launch::deferred,
        [this, is_concurrent, views = list_parameter_views(state), streams = state.streams] {
          return is_concurrent ? find_nan(views, {}, {}, 1)
                               : find_nan(views, streams, coordinator->make_progress_callback(),
                                          kDefaultWorkerCount);
        });
  }

  std::optional<Error> try_run() noexcept {
    std::optional<Error> failure;
    try {
      run();
      return std::nullopt;
    } catch (const Error& error) {
      failure = error;
    } catch (const std::exception& error) {
      failure.emplace(ErrorCode::kInterrupted, error.what());
    }
    try {
      snapshot.reset();
      job->release_tensors();
      // Logged immediately, because the process may be killed before result() is called.
      log(fmt::format("the background save to {} failed: {}", quote_string(path.native()),
                      failure->what()));
    } catch (const std::exception&) {
    }
    return failure;
  }
};

// Returns true if `bytes` is at most 75% of the available host memory divided by the number of
// local ranks, each of which allocates its own snapshot.
bool can_allocate_snapshot(int64_t bytes, int rank_count) {
  return bytes <= get_available_memory() / 4 * 3 / get_local_rank_count(rank_count);
}

}  // namespace

PendingSave start_background_save(const std::function<BackgroundWork()>& prepare, const Path& path,
                                  Group group, Storage& storage,
                                  std::function<void()> check_peers) {
  const SaveStartLock lock;
  const auto job = std::make_shared<Job>(group.interrupt);
  auto task =
      std::make_unique<BackgroundSaveTask>(BackgroundSaveTask{job, path, storage, group.log});
  const int rank_count = group.size;
  group.interrupt = [&job = *job, interrupt = std::move(group.interrupt),
                     check_peers = std::move(check_peers)] {
    if (job.is_cancelled()) throw_error(ErrorCode::kInterrupted, "the save was interrupted.");
    if (interrupt && !is_background_thread) interrupt();
    if (check_peers) check_peers();
  };
  task->coordinator = create_coordinator(std::move(group), format_operation_name("save", path));
  task->coordinator->run_or_abort([&] {
    Job::wait_and_rethrow_current();
    task->path = resolve_path(path);  // The working directory may change.
    BackgroundWork& work = task->work = prepare();
    Path& reuse_from = work.options.save.reuse_from;
    if (!reuse_from.empty()) reuse_from = resolve_path(reuse_from);
    task->glob_usage = filter_state(work.input.state, work.input.filter);
    std::erase_if(work.input.overlapped,
                  [&](TensorId id) { return work.input.state.tensors[id].views.empty(); });
    if (!work.input.overlapped.empty()) remove_unstored_views(work.input.state);
    task->snapshot = Snapshot::take(
        work.input.state,
        {.deferred_tensors = work.input.overlapped,
         .uses_device_memory = work.input.snapshot == SnapshotLocation::kDevice,
         .max_bytes = work.options.max_snapshot_bytes,
         .can_allocate = [&](int64_t bytes) { return can_allocate_snapshot(bytes, rank_count); },
         .on_progress = task->coordinator->make_progress_callback()});
    job->retain_tensors(work.input);
    if (task->snapshot && !task->snapshot->has_deferred_copies()) job->release_tensors();
  });

  const bool reads_source_tensors = task->snapshot == nullptr;
  std::thread([job, task = std::move(task)]() mutable {
    is_background_thread = true;
    std::optional<Error> failure = task->try_run();
    task.reset();
    job->set_ended(std::move(failure));
  }).detach();
  Job::set_current(job);
  try {
    if (reads_source_tensors) job->wait_until_ended();
  } catch (...) {  // The caller may modify its tensors once this returns.
    job->cancel();
    job->take_error();
    throw;
  }
  return PendingSave(job);
}

PendingSave save_async(const std::function<SaveInput()>& capture, const Path& path, Group group,
                       const BackgroundSaveOptions& options, Storage& storage) {
  return start_background_save([&] { return BackgroundWork{capture(), options}; }, path,
                               std::move(group), storage);
}

std::vector<TensorId> find_overlappable_tensors(const State& state) {
  std::set<TensorId> optimized_ids, capturable_ids;
  for_each_node(Kind::kObject, state.tree, [&](const Node& node) {
    if (!node.is_object(tag::kOptimizer)) return;
    for (const OptimizerParameter& parameter :
         OptimizerView(node.unwrap_objects(), "").parameters) {
      const Node* capturable =
          parameter.group != nullptr ? parameter.group->find("capturable") : nullptr;
      std::set<TensorId>& ids =
          capturable != nullptr && capturable->number != 0 ? capturable_ids : optimized_ids;
      if (parameter.tensor >= 0) ids.insert(parameter.tensor);
      if (parameter.state == nullptr) continue;
      for_each_node(Kind::kTensor, *parameter.state, [&](const Node& leaf) {
        // Copying a scalar step counter is cheaper than tracking its version.
        if (!state.tensors[leaf.number].info.shape.empty()) ids.insert(leaf.number);
      });
    }
  });
  std::vector<TensorId> ids;
  std::ranges::set_difference(optimized_ids, capturable_ids, std::back_inserter(ids));
  const std::vector<bool> is_stored = find_stored_tensors(state);
  std::erase_if(ids, [&](TensorId id) {
    return !is_stored[id] || state.tensors[id].info.role == Role::kHostOnly;
  });
  return ids;
}

}  // namespace ckpt
