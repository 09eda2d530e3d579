#include "device/transfer_worker.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "base/parallel.h"
#include "base/per_process.h"
#include "device/cuda/cuda_backend.h"
#include "tensor/strided_copy.h"

namespace ckpt {
namespace {

/// Reserves part of kTransferMemoryBudget for the workers of one transfer.
class MemoryReservation {
 public:
  MemoryReservation(size_t max_worker_count, int64_t worker_bytes)
      : worker_count_(max_worker_count) {
    // A single worker is a small transfer, or a nested one that its parent has reserved for.
    if (max_worker_count == 1) return;
    constexpr int64_t kGuaranteedWorkerCount = 4;
    const std::lock_guard guard(budget_.mutex);
    worker_count_ = std::min<size_t>(
        max_worker_count, std::max(budget_.available_bytes / worker_bytes, kGuaranteedWorkerCount));
    reserved_bytes_ = static_cast<int64_t>(worker_count_) * worker_bytes;
    budget_.available_bytes -= reserved_bytes_;
  }
  MemoryReservation(const MemoryReservation&) = delete;
  MemoryReservation& operator=(const MemoryReservation&) = delete;

  ~MemoryReservation() {
    const std::lock_guard guard(budget_.mutex);
    budget_.available_bytes += reserved_bytes_;
  }

  [[nodiscard]] size_t worker_count() const { return worker_count_; }

 private:
  struct Budget {
    std::mutex mutex;
    int64_t available_bytes = kTransferMemoryBudget;
  };

  Budget& budget_ = get_process_singleton<Budget>();
  size_t worker_count_;
  int64_t reserved_bytes_ = 0;
};

}  // namespace

DeviceBackend& TransferWorker::get_backend(Device device) {
  if (!device.is_gpu()) return get_host_backend();
  if (!gpu_backends_.contains(device)) {
    buffer_.pin(device);
    if (scratch_buffer_) scratch_buffer_->pin(device);
    gpu_backends_.emplace(
        device, make_cuda_backend(get_transfer_stream(device, worker_index_), WaitMode::kSleep));
  }
  return *gpu_backends_.at(device);
}

std::byte* TransferWorker::allocate(int64_t size) {
  if (allocated_bytes_ + size > buffer_.size()) wait();
  return buffer() + std::exchange(allocated_bytes_, allocated_bytes_ + size);
}

std::byte* TransferWorker::get_scratch_buffer() {
  if (!scratch_buffer_) {
    scratch_buffer_.emplace();
    if (!gpu_backends_.empty()) scratch_buffer_->pin(gpu_backends_.begin()->first);
  }
  return scratch_buffer_->data();
}

// A backend accepts at most StagingBuffer::kBytes of a strided view in one call.
void TransferWorker::gather(const View& source, int64_t begin, int64_t size,
                            std::byte* destination) {
  DeviceBackend& backend = get_backend(source.device);
  for (int64_t offset = 0; offset < size; offset += StagingBuffer::kBytes) {
    backend.gather(source, begin + offset, std::min(StagingBuffer::kBytes, size - offset),
                   destination + offset);
  }
  if (source.sign_flips == 0) return;
  backend.wait();
  flip_signs({destination, static_cast<size_t>(size)}, source.element_size, source.sign_flips);
}

void TransferWorker::scatter(std::byte* source, const Box& chunk, int64_t begin, int64_t size,
                             const View& destination) {
  DeviceBackend& backend = get_backend(destination.device);
  for (int64_t offset = 0; offset < size; offset += StagingBuffer::kBytes) {
    backend.scatter(source + offset, chunk, begin + offset,
                    std::min(StagingBuffer::kBytes, size - offset), destination);
  }
}

// The ranges that fit the buffer together are submitted to the GPU in one batch.
void TransferWorker::copy(const View& source, const View& destination) {
  const int64_t total_bytes = destination.bytes();
  if (!source.device.is_gpu() && is_contiguous_host_view(destination)) {
    return gather(source, 0, total_bytes, destination.data);
  }
  for (int64_t begin = 0; begin < total_bytes; begin += buffer_.size()) {
    const int64_t size = std::min(buffer_.size(), total_bytes - begin);
    std::byte* bytes = allocate(size);
    gather(source, begin, size, bytes);
    staged_ranges_.push_back({&destination, begin, size, bytes});
  }
}

void TransferWorker::wait() {
  for (const auto& [device, backend] : gpu_backends_) backend->wait();
  allocated_bytes_ = 0;
  if (staged_ranges_.empty()) return;
  for (const auto& [destination, begin, size, bytes] : std::exchange(staged_ranges_, {})) {
    scatter(bytes, destination->box, begin, size, *destination);
  }
  wait();
}

void run_transfers(size_t task_count, const std::set<Device>& devices, const Streams& streams,
                   const ProgressCallback& on_progress,
                   const std::function<void(size_t task, TransferWorker& worker)>& run_task,
                   const WorkerLimits& limits, const std::function<void()>& on_failure) {
  for (const Device device : devices) {
    if (!device.is_gpu()) continue;
    wait_for_stream({device, streams.contains(device) ? streams.at(device) : nullptr}, on_progress);
  }
  // A GPU backend has a buffer of its own for strided tensors.
  const int extra_buffer_count =
      (limits.uses_second_buffer ? 1 : 0) + (std::ranges::any_of(devices, &Device::is_gpu) ? 1 : 0);
  const MemoryReservation reservation(
      get_worker_count(task_count, limits.max_count),
      limits.buffer_bytes + extra_buffer_count * StagingBuffer::kBytes);
  std::vector<std::optional<TransferWorker>> workers(reservation.worker_count());
  parallel_for(task_count, workers.size(), on_progress, [&](size_t task, size_t worker_index) {
    std::optional<TransferWorker>& worker = workers[worker_index];
    try {
      if (!worker) worker.emplace(worker_index, limits.buffer_bytes);
      run_task(task, *worker);
      worker->wait();
    } catch (...) {
      if (on_failure) on_failure();
      throw;
    }
  });
}

}  // namespace ckpt
