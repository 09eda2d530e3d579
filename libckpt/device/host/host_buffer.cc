#include "device/host/host_buffer.h"

#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <new>

#include "base/huge_pages.h"
#include "device/cuda/cuda_driver.h"
#include "device/device_library.h"

namespace ckpt {
namespace {

void warn_about_pinning_once(cuda::Result result) {
  static std::atomic_flag has_warned;
  if (has_warned.test_and_set()) return;
  const std::string message = fmt::format(
      "the NVIDIA driver failed to pin host memory: {}. Copies to and from GPUs will be slower. "
      "Check the host's free memory and `ulimit -l`.",
      cuda::format_error(result));
  if (DeviceLibrary* library = get_device_library()) return library->log_warning(message);
  fmt::print(stderr, "libckpt: {}\n", message);
}

}  // namespace

HostBuffer::HostBuffer(int64_t size)
    : size_(size),
      pinning_devices_((size + kSliceBytes - 1) / kSliceBytes, Device::host()),
      mapping_(mmap(nullptr, size + kHugePageBytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
  if (mapping_ == MAP_FAILED) throw std::bad_alloc();
  data_ =
      static_cast<std::byte*>(mapping_) + -reinterpret_cast<uintptr_t>(mapping_) % kHugePageBytes;
  // Huge pages make a direct transfer a few large requests, not hundreds of small ones.
  madvise(data_, size, MADV_HUGEPAGE);
  // A fork during a direct transfer could corrupt it, and data loaders fork at any time.
  madvise(data_, size, MADV_DONTFORK);
}

HostBuffer::~HostBuffer() {
  for (int64_t offset = 0; offset < size_; offset += kSliceBytes) {
    if (!is_pinned(offset)) continue;
    cuda::release(pinning_devices_[offset / kSliceBytes],
                  [&] { cuda::get_driver().cuMemHostUnregister(data_ + offset); });
  }
  munmap(mapping_, size_ + kHugePageBytes);
}

bool HostBuffer::is_pinned(int64_t offset) const {
  return pinning_devices_[offset / kSliceBytes].is_gpu();
}

void HostBuffer::pin_slice(int64_t offset, Device device) {
  if (is_pinned(offset)) return;
  const int64_t begin = offset / kSliceBytes * kSliceBytes;
  const int64_t size = std::min(kSliceBytes, size_ - begin);
  // Otherwise the driver would fault the pages in while it holds its lock.
  madvise(data_ + begin, size, MADV_POPULATE_WRITE);
  const cuda::ContextScope scope(device);
  const cuda::Result result =
      cuda::get_driver().cuMemHostRegister(data_ + begin, size, cuda::kRegisterPortable);
  if (result != 0) return warn_about_pinning_once(result);
  pinning_devices_[offset / kSliceBytes] = device;
}

}  // namespace ckpt
