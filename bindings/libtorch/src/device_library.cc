// Uses only LibTorch's device-independent interfaces, so that building needs no CUDA headers.

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/StreamGuard.h>

#include <array>
#include <bit>

#include "ckpt/distributed/coordinator.h"
#include "device/device_library.h"
#include "torch_tensors.h"

namespace ckpt::libtorch {
namespace {

// The id of a stream that LibTorch did not create is its handle.
c10::Stream to_torch_stream(const CudaStream& stream) {
  return c10::Stream(c10::Stream::UNSAFE, to_torch_device(stream.device),
                     reinterpret_cast<c10::StreamId>(stream.handle));
}

// Wraps `view` with an arbitrary dtype of its element size, which is enough for a copy.
at::Tensor wrap_untyped(const View& view) {
  constexpr std::array kDTypes{at::kByte, at::kShort, at::kInt, at::kLong, at::kComplexDouble};
  return wrap_view(view, kDTypes.at(std::countr_zero<unsigned>(view.element_size)));
}

class TorchDeviceLibrary final : public DeviceLibrary {
 public:
  std::shared_ptr<std::byte> allocate(int64_t size, const CudaStream& stream) override {
    const c10::StreamGuard guard(to_torch_stream(stream));
    try {
      const auto owner =
          std::make_shared<c10::DataPtr>(c10::GetAllocator(c10::kCUDA)->allocate(size));
      return {owner, static_cast<std::byte*>(owner->get())};
    } catch (const c10::OutOfMemoryError&) {
      return nullptr;
    }
  }

  void copy(const View& destination, const View& source, const CudaStream& stream) override {
    const c10::StreamGuard guard(to_torch_stream(stream));
    wrap_untyped(destination).copy_(wrap_untyped(source));
  }

  std::optional<AllocatorUsage> get_usage(Device device) override {
    try {
      const auto statistics =
          c10::getDeviceAllocator(c10::kCUDA)->getDeviceStats(to_torch_device(device).index());
      // Index 0 is the sum over all pools. Only the native allocator counts its driver calls.
      return AllocatorUsage{.allocated = statistics.allocated_bytes[0].current,
                            .reserved = statistics.reserved_bytes[0].current,
                            .peak_reserved = statistics.reserved_bytes[0].peak,
                            .release_count = statistics.num_device_alloc > 0
                                                 ? std::optional(statistics.num_device_free)
                                                 : std::nullopt};
    } catch (const c10::Error&) {  // A pluggable allocator keeps no statistics.
      return std::nullopt;
    }
  }

  void log_warning(const std::string& message) override { log_to_stderr(message); }
};

}  // namespace

void register_device_library() {
  static auto& library = *new TorchDeviceLibrary;
  set_device_library(library);
}

}  // namespace ckpt::libtorch
