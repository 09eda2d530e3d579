// Streams and events. Queued work runs as late as CUDA's ordering rules allow.
#include <chrono>
#include <condition_variable>
#include <deque>
#include <set>
#include <thread>
#include <vector>

#include "sim.h"

namespace {

/// The point at which a stream has finished its first `count` operations.
struct StreamPosition {
  CUstream stream = nullptr;
  uint64_t count = 0;
};

struct Operation {
  std::vector<StreamPosition> dependencies;
  std::function<void()> work;
  bool is_host_function = false;  // Run and dequeued by a dedicated thread.
};

}  // namespace

/// Never freed: positions may outlive the handle, and queued work survives its destruction.
struct CUstream_st {
  CUcontext context;
  unsigned flags;
  int priority;
  bool is_default = false;
  bool destroyed = false;
  uint64_t finished = 0;
  std::deque<Operation> queue = {};

  StreamPosition get_tail() { return {this, finished + queue.size()}; }
};

struct CUevent_st {
  CUcontext context;
  StreamPosition position = {};
  std::chrono::steady_clock::time_point recorded = {};
};

namespace simgpu {
namespace {

// Leaked, because CUDA is called from exit handlers.
auto& streams = *new std::set<CUstream>;
auto& events = *new std::set<CUevent>;
auto& host_function_done = *new std::condition_variable_any;

CUstream resolve_stream(CUstream stream) {
  if (stream && stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD) {
    require(streams.contains(stream) && !stream->destroyed, CUDA_ERROR_INVALID_HANDLE);
    return stream;
  }
  CUcontext context = get_current_context();
  for (CUstream other : streams)
    if (other->context == context && other->is_default && !other->destroyed) return other;
  return *streams.insert(new CUstream_st{context, CU_STREAM_DEFAULT, 0, true}).first;
}

CUstream resolve_in_current_context(CUstream stream) {
  require(resolve_stream(stream)->context == get_current_context(), CUDA_ERROR_INVALID_HANDLE);
  return resolve_stream(stream);
}

CUevent validate_event(CUevent event) {
  require(events.contains(event), CUDA_ERROR_INVALID_HANDLE);
  return event;
}

// The default stream and the blocking streams of its context wait for one another.
StreamPosition enqueue(CUstream stream, Operation operation = {}) {
  for (CUstream other : streams) {
    const bool blocking = !((stream->flags | other->flags) & CU_STREAM_NON_BLOCKING);
    if (blocking && other->context == stream->context && other->is_default != stream->is_default &&
        !other->queue.empty())
      operation.dependencies.push_back(other->get_tail());
  }
  stream->queue.push_back(std::move(operation));
  return stream->get_tail();
}

void dequeue(CUstream stream) {
  stream->queue.pop_front();
  ++stream->finished;
}

// Runs only the operations that `position` depends on. At an unfinished host function, blocks with
// the lock released if `wait` is set, and otherwise throws CUDA_ERROR_NOT_READY.
void run_until(StreamPosition position, bool wait) {
  CUstream stream = position.stream;
  while (stream && stream->finished < position.count) {
    const uint64_t finished_count = stream->finished;
    for (StreamPosition dependency : std::vector(stream->queue.front().dependencies))
      run_until(dependency, wait);
    if (stream->finished != finished_count) continue;  // Another thread ran it meanwhile.
    if (const Operation& next = stream->queue.front(); next.is_host_function) {
      require(wait, CUDA_ERROR_NOT_READY);
      host_function_done.wait(state_mutex);
    } else {
      if (next.work) next.work();
      dequeue(stream);
    }
  }
}

// A host function must run without any synchronization, so a thread runs it after a delay.
void launch_host_function(CUstream stream, CUhostFn function, void* data) {
  const StreamPosition before = enqueue(stream);
  enqueue(stream, {.dependencies = {}, .work = {}, .is_host_function = true});
  std::thread([=] {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    run_api_call([&] { run_until(before, true); });
    function(data);
    run_api_call([&] { dequeue(stream); });
    host_function_done.notify_all();
  }).detach();
}

}  // namespace

void submit(CUstream stream, std::function<void()> work, bool wait) {
  get_current_context();
  const StreamPosition position = enqueue(resolve_stream(stream), {{}, std::move(work)});
  if (wait) run_until(position, true);
}

void finish_streams(CUcontext context) {
  for (CUstream stream : streams)
    if (!context || stream->context == context) run_until(stream->get_tail(), true);
}

void destroy_streams(CUcontext context) {
  for (CUstream stream : streams) stream->destroyed |= stream->context == context;
  std::erase_if(events, [&](CUevent event) { return event->context == context; });
}

}  // namespace simgpu

using namespace simgpu;

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int priority) {
  return run_api_call([&] {
    count_call("stream");
    dereference(stream) =
        *streams.insert(new CUstream_st{get_current_context(), flags, priority}).first;
  });
}
CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return cuStreamCreateWithPriority(stream, flags, 0);
}
CUresult cuStreamDestroy(CUstream stream) {
  return run_api_call([&] {
    require(!resolve_stream(stream)->is_default, CUDA_ERROR_INVALID_HANDLE);
    stream->destroyed = true;
  });
}
CUresult cuStreamSynchronize(CUstream stream) {
  return run_api_call([&] {
    check_capture_safety();
    run_until(enqueue(resolve_stream(stream)), true);
  });
}
CUresult cuStreamQuery(CUstream stream) {
  return run_api_call([&] { run_until(enqueue(resolve_stream(stream)), false); });
}
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  return run_api_call(
      [&] { enqueue(resolve_stream(stream), {{validate_event(event)->position}, {}}); });
}
CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  return run_api_call([&] { dereference(context) = resolve_stream(stream)->context; });
}
CUresult cuStreamGetDevice(CUstream stream, CUdevice* device) {
  return run_api_call([&] { dereference(device) = resolve_stream(stream)->context->ordinal; });
}
CUresult cuStreamGetFlags(CUstream stream, unsigned* flags) {
  return run_api_call([&] { dereference(flags) = resolve_stream(stream)->flags; });
}
CUresult cuStreamGetPriority(CUstream stream, int* priority) {
  return run_api_call([&] { dereference(priority) = resolve_stream(stream)->priority; });
}
CUresult cuStreamGetId(CUstream stream, unsigned long long* id) {
  return run_api_call(
      [&] { dereference(id) = reinterpret_cast<uintptr_t>(resolve_stream(stream)); });
}
CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  return run_api_call([&] {
    get_current_context();
    if (least) *least = 0;
    if (greatest) *greatest = -5;
  });
}
CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
  return run_api_call([&] {
    require(function);
    launch_host_function(resolve_stream(stream), function, data);
  });
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  return run_api_call(
      [&] { dereference(event) = *events.insert(new CUevent_st{get_current_context()}).first; });
}
CUresult cuEventDestroy(CUevent event) {
  return run_api_call([&] {
    events.erase(validate_event(event));
    delete event;
  });
}
CUresult cuEventSynchronize(CUevent event) {
  return run_api_call([&] {
    check_capture_safety();
    run_until(validate_event(event)->position, true);
  });
}
CUresult cuEventQuery(CUevent event) {
  return run_api_call([&] { run_until(validate_event(event)->position, false); });
}
CUresult cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned) {
  return cuEventRecord(event, stream);
}
CUresult cuEventRecord(CUevent event, CUstream stream) {
  return run_api_call([&] {
    require(validate_event(event)->context == resolve_stream(stream)->context,
            CUDA_ERROR_INVALID_HANDLE);
    event->position = enqueue(resolve_stream(stream));
    event->recorded = std::chrono::steady_clock::now();
  });
}
CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return run_api_call([&] {
    require(validate_event(start)->position.stream && validate_event(end)->position.stream,
            CUDA_ERROR_INVALID_HANDLE);
    dereference(milliseconds) =
        std::chrono::duration<float, std::milli>(end->recorded - start->recorded).count();
  });
}

// Kernels load and launch, and do nothing.
CUresult cuModuleLoadData(CUmodule* module, const void*) {
  return run_api_call(
      [&] { dereference(module) = reinterpret_cast<CUmodule>(get_current_context()); });
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  return run_api_call([&] { dereference(function) = reinterpret_cast<CUfunction>(module); });
}
CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, CUstream stream, void**, void**) {
  return run_api_call([&] { resolve_in_current_context(stream); });
}
