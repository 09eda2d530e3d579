// Contiguous ranges are collected and submitted in one driver call. A strided range is rearranged
// on the GPU by the DeviceLibrary. If it is small, or there is no library or no free GPU memory, it
// crosses the bus in the order of its own memory instead, and is rearranged on the host.
#include "device/cuda/cuda_backend.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>

#include "device/cuda/copy_batch.h"
#include "device/cuda/cuda_driver.h"
#include "device/device_library.h"
#include "device/staging_buffer.h"
#include "tensor/copy_loops.h"
#include "tensor/strided_copy.h"

namespace ckpt {
namespace {

// Below this size, rearranging on the host takes less time than calling the DeviceLibrary.
constexpr int64_t kMinDevicePackBytes = 64 << 10;
// A 2D copy with shorter rows is limited by the row count instead of the bus.
constexpr int64_t kMinRowBytes = 512;

/// A host view of `data` with the shape and dimension order of `view`, and no gaps.
View make_packed_view(const View& view, std::byte* data) {
  std::vector<size_t> order(view.strides.size());
  std::iota(order.rbegin(), order.rend(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t d) { return view.strides[d]; });
  View packed{data, view.box, view.strides, view.element_size, Device::host()};
  int64_t stride = view.element_size;
  for (const size_t d : order) {
    if (view.strides[d] == 0) continue;
    packed.strides[d] = stride;
    stride *= view.box.shape[d];
  }
  return packed;
}

bool is_valid_pitch(const Loop& rows, int64_t row_bytes) {
  return std::min(rows.destination_stride, rows.source_stride) >= row_bytes &&
         std::max(rows.destination_stride, rows.source_stride) <= cuda::kMaxPitch;
}

/// Whether one 1D or 2D copy transfers the pair at the speed of the bus.
bool is_single_copy(const ViewPair& pair) {
  const CopyLoops copy_loops(pair.buffer, pair.tensor);
  return copy_loops.loops.empty() ||
         (copy_loops.loops.size() == 1 && copy_loops.run >= kMinRowBytes &&
          is_valid_pitch(copy_loops.loops[0], copy_loops.run));
}

class CudaBackend final : public DeviceBackend {
 public:
  CudaBackend(SharedStream& stream, WaitMode wait_mode)
      : stream_(stream), end_event_(stream.device, wait_mode) {}
  CudaBackend(const CudaBackend&) = delete;
  CudaBackend& operator=(const CudaBackend&) = delete;

  ~CudaBackend() override {
    cuda::release(stream_.device, [&] { synchronize(); });
  }

  void gather(const View& source, int64_t begin, int64_t size, std::byte* destination) override {
    if (source.is_dense()) return batch_.add(destination, source.data + begin, size);
    const auto pair_with = [&](std::byte* buffer, Device device) {
      return pair_views(buffer, device, source.box, begin, size, source);
    };
    const std::vector<ViewPair> pairs = pair_with(destination, Device::host());
    const auto pack = [&](DeviceLibrary& library, std::byte* temporary) {
      for (const auto& [buffer, tensor] : pair_with(temporary, stream_.device)) {
        library.copy(buffer, tensor, stream_);
      }
      batch_.add(destination, temporary, size);
      submit_batch();
    };
    if (try_on_device(pairs, size, pack)) return;
    for (const ViewPair& pair : pairs) {
      const auto& [buffer, tensor] = pair;
      if (is_single_copy(pair) || make_packed_view(tensor, nullptr).strides == buffer.strides) {
        copy_rows(buffer, tensor);
        continue;
      }
      View packed = make_packed_view(tensor, allocate_scratch(tensor.bytes()));
      copy_rows(packed, tensor);
      host_copies_.push_back({buffer, std::move(packed)});
    }
  }

  void scatter(std::byte* source, const Box& chunk, int64_t begin, int64_t size,
               const View& destination) override {
    if (destination.box == chunk && destination.is_dense()) {
      return batch_.add(destination.data + begin, source, size);
    }
    const auto pair_with = [&](std::byte* buffer, Device device) {
      return pair_views(buffer, device, chunk, begin, size, destination);
    };
    const std::vector<ViewPair> pairs = pair_with(source, Device::host());
    const auto unpack = [&](DeviceLibrary& library, std::byte* temporary) {
      batch_.add(temporary, source, size);
      submit_batch();
      for (const auto& [buffer, tensor] : pair_with(temporary, stream_.device)) {
        library.copy(tensor, buffer, stream_);
      }
    };
    if (try_on_device(pairs, size, unpack)) return;
    for (const ViewPair& pair : pairs) {
      const auto& [buffer, tensor] = pair;
      if (is_single_copy(pair)) {
        copy_rows(tensor, buffer);
        continue;
      }
      const View packed = make_packed_view(tensor, allocate_scratch(tensor.bytes()));
      copy_strided(packed, buffer);
      copy_rows(tensor, packed);
    }
  }

  void wait() override {
    submit_batch();
    synchronize();
    for (const auto& [buffer, packed] : std::exchange(host_copies_, {})) {
      copy_strided(buffer, packed);
    }
    scratch_used_bytes_ = 0;
  }

 private:
  /// Calls `rearrange` with `size` bytes of GPU memory, unless the host is to transfer `pairs`.
  bool try_on_device(const std::vector<ViewPair>& pairs, int64_t size, const auto& rearrange) {
    DeviceLibrary* library = get_device_library();
    if (library == nullptr || size < kMinDevicePackBytes ||
        std::ranges::all_of(pairs, is_single_copy)) {
      return false;
    }
    const std::lock_guard guard(stream_.temporary_buffer_mutex);
    const cuda::ContextScope scope(stream_.device);
    const std::shared_ptr<std::byte> temporary = library->allocate(size, stream_);
    if (!temporary) return false;
    has_queued_work_ = true;
    rearrange(*library, temporary.get());
    return true;
  }

  std::byte* allocate_scratch(int64_t size) {
    if (!scratch_) scratch_.emplace().pin(stream_.device);
    if (scratch_used_bytes_ + size > StagingBuffer::kBytes) wait();
    return scratch_->data() + std::exchange(scratch_used_bytes_, scratch_used_bytes_ + size);
  }

  void submit_batch() {
    if (batch_.empty()) return;
    has_queued_work_ = true;
    batch_.submit(stream_);
  }

  /// Copies between views whose dimensions are in the same order, by 1D and 2D copies.
  void copy_rows(const View& destination, const View& source) {
    CopyLoops copy_loops(destination, source);
    std::erase_if(copy_loops.loops, [](const Loop& loop) { return loop.destination_stride == 0; });
    Loop rows = copy_loops.pop();
    if (!is_valid_pitch(rows, copy_loops.run)) copy_loops.loops.push_back(std::exchange(rows, {}));
    const cuda::ContextScope scope(stream_.device);
    copy_loops.for_each(
        destination.data, source.data,
        [&](const std::byte* row_destination, const std::byte* row_source) {
          if (rows.count == 1) return batch_.add(row_destination, row_source, copy_loops.run);
          const cuda::Copy2D copy{
              {.device = row_source, .pitch = static_cast<size_t>(rows.source_stride)},
              {.device = row_destination, .pitch = static_cast<size_t>(rows.destination_stride)},
              static_cast<size_t>(copy_loops.run),
              static_cast<size_t>(rows.count)};
          has_queued_work_ = true;
          cuda::check(driver_.cuMemcpy2DAsync(&copy, stream_.handle), "copy to or from",
                      stream_.device);
        });
  }

  void synchronize() {
    if (!std::exchange(has_queued_work_, false)) return;
    end_event_.record(stream_);
    end_event_.synchronize();
  }

  const cuda::Driver& driver_ = cuda::get_driver();
  SharedStream& stream_;
  CudaEvent end_event_;
  bool has_queued_work_ = false;

  CopyBatch batch_;

  std::optional<StagingBuffer> scratch_;
  int64_t scratch_used_bytes_ = 0;
  std::vector<ViewPair> host_copies_;  // Out of `scratch_`, once the GPU has filled it.
};

}  // namespace

std::unique_ptr<DeviceBackend> make_cuda_backend(SharedStream& stream, WaitMode wait_mode) {
  return std::make_unique<CudaBackend>(stream, wait_mode);
}

}  // namespace ckpt
