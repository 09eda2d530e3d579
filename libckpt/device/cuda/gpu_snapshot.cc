#include "device/cuda/gpu_snapshot.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <thread>
#include <utility>

#include "device/cuda/cuda_backend.h"
#include "device/cuda/cuda_driver.h"
#include "device/cuda/device_budget.h"
#include "device/transfer_worker.h"

namespace ckpt {
namespace {

// The most that is queued at once in the background. Training's own transfers, such as
// Tensor.item(), use the same copy engine, and wait until the whole queue is empty.
constexpr int64_t kBackgroundBatchBytes = 32 << 20;
// Pinning a slice blocks kernel launches for about 2 ms. Without a pause, they would not get the
// driver's lock until the last slice.
constexpr std::chrono::milliseconds kPinningPause(5);

}  // namespace

GpuSnapshot::GpuSnapshot(Device device, HostBuffer& arena)
    : stream_(get_snapshot_stream(device)),
      arena_(arena),
      backend_(make_cuda_backend(stream_, WaitMode::kSpin)) {}

void GpuSnapshot::add_source(View view, int64_t offset, int64_t size, bool is_deferred) {
  sources_.push_back({std::move(view), offset});
  constexpr int64_t kSlice = HostBuffer::kSliceBytes;
  const Stage stage = is_deferred ? Stage::kDeferred : Stage::kImmediate;
  for (int64_t begin = offset; begin < offset + size; begin = segments_.back().end) {
    if (segments_.empty() || segments_.back().stage != stage || begin % kSlice == 0) {
      segments_.push_back({begin, begin, stage});
    }
    segments_.back().end = std::min(offset + size, (begin / kSlice + 1) * kSlice);
  }
}

// Calls `visit(view, view_begin, size, arena_offset)` for the GPU memory that belongs in bytes
// [begin, end) of the arena.
void GpuSnapshot::for_each_source(const Segment& segment, int64_t begin, int64_t end,
                                  const auto& visit) const {
  if (segment.device_copy) {
    const Box box = Box::from_shape({segment.end - segment.begin});
    return visit(View::make_dense(segment.device_copy.get(), box, 1, device()),
                 begin - segment.begin, end - begin, begin);
  }
  for (auto source = std::ranges::upper_bound(sources_, begin, {}, &SourceView::offset) - 1;
       source != sources_.end() && source->offset < end; ++source) {
    const int64_t last = std::min(end, source->offset + source->view.bytes());
    const int64_t step = source->view.is_dense() ? end - begin : StagingBuffer::kBytes;
    for (int64_t offset = std::max(begin, source->offset); offset < last; offset += step) {
      visit(source->view, offset - source->offset, std::min(step, last - offset), offset);
    }
  }
}

void GpuSnapshot::start_copies(bool uses_device_memory) {
  if (uses_device_memory) copy_within_device();
  copy_to_host(Stage::kImmediate);
}

void GpuSnapshot::copy_within_device() {
  const cuda::ContextScope scope(device());
  DeviceBudget budget(stream_);
  for (Segment& segment : segments_) {
    std::shared_ptr<std::byte> memory = budget.allocate(segment.end - segment.begin);
    if (!memory) return;
    for_each_source(segment, segment.begin, segment.end,
                    [&](const View& view, int64_t begin, int64_t size, int64_t offset) {
                      backend_->gather(view, begin, size, memory.get() + (offset - segment.begin));
                    });
    segment.device_copy = std::move(memory);
    segment.stage = Stage::kOnDevice;
  }
}

void GpuSnapshot::copy_to_host(Stage stage) {
  const bool is_background = stage != Stage::kImmediate;
  const int64_t step = is_background ? kBackgroundBatchBytes : HostBuffer::kSliceBytes;
  std::vector<Segment*> pageable_segments;
  for (Segment& segment : segments_) {
    if (segment.stage != stage) continue;
    segment.stage = Stage::kOnHost;
    if (!arena_.is_pinned(segment.begin)) {
      pageable_segments.push_back(&segment);
      continue;
    }
    for (int64_t first = segment.begin; first < segment.end; first += step) {
      for_each_source(segment, first, std::min(first + step, segment.end),
                      [&](const View& view, int64_t begin, int64_t size, int64_t offset) {
                        backend_->gather(view, begin, size, arena_.data() + offset);
                      });
      if (is_background) backend_->wait();
    }
    segment.device_copy.reset();
  }
  copy_to_pageable(pageable_segments);
}

// Goes through pinned staging buffers, so that several threads fault the arena's pages in and the
// caller does not wait for the arena to be pinned.
void GpuSnapshot::copy_to_pageable(const std::vector<Segment*>& segments) {
  if (segments.empty()) return;
  struct Task {
    std::shared_ptr<const Segment> segment;  // The last task of a segment frees its device copy.
    int64_t begin;
  };
  std::vector<Task> tasks;
  for (Segment* segment : segments) {
    const auto shared = std::make_shared<const Segment>(*segment);
    segment->device_copy.reset();
    for (int64_t begin = shared->begin; begin < shared->end; begin += StagingBuffer::kBytes) {
      tasks.push_back({shared, begin});
    }
  }
  const auto run_task = [&](size_t index, TransferWorker& worker) {
    Task& task = tasks[index];
    const int64_t end = std::min(task.begin + StagingBuffer::kBytes, task.segment->end);
    for_each_source(*task.segment, task.begin, end,
                    [&](const View& view, int64_t begin, int64_t size, int64_t offset) {
                      worker.gather(view, begin, size, worker.buffer() + (offset - task.begin));
                    });
    worker.wait();
    task.segment.reset();
    std::memcpy(arena_.data() + task.begin, worker.buffer(), end - task.begin);
  };
  run_transfers(tasks.size(), {device()}, {{device(), stream_.handle}}, {}, run_task);
}

bool GpuSnapshot::has_deferred_copies() const {
  return std::ranges::contains(segments_, Stage::kDeferred, &Segment::stage);
}

void GpuSnapshot::copy_deferred() { copy_to_host(Stage::kDeferred); }

void GpuSnapshot::drain() { copy_to_host(Stage::kOnDevice); }

bool GpuSnapshot::needs_pinning() const {
  return !std::ranges::all_of(
      segments_, [&](const Segment& segment) { return arena_.is_pinned(segment.begin); });
}

void GpuSnapshot::pin() {
  for (const Segment& segment : segments_) {
    if (arena_.is_pinned(segment.begin)) continue;
    arena_.pin_slice(segment.begin, device());
    if (!arena_.is_pinned(segment.begin)) return;
    std::this_thread::sleep_for(kPinningPause);
  }
}

}  // namespace ckpt
