#include "device/cuda/copy_batch.h"

#include <utility>

#include "base/huge_pages.h"
#include "device/cuda/cuda_driver.h"

namespace ckpt {
namespace {

/// Determines whether two adjacent ranges belong to one allocation. The driver rejects a copy that
/// spans two allocations or two pinned ranges.
class AllocationCursor {
 public:
  /// Whether `address` and the byte before it are certain to be in one allocation.
  bool is_interior(const std::byte* address) {
    const auto position = reinterpret_cast<uintptr_t>(address);
    // Every HostBuffer, and every slice of one, starts at such an address.
    if (position % kHugePageBytes == 0) return false;
    if (position < begin_ || position >= end_) {
      cuda::Address base = nullptr;
      size_t size = 0;
      if (cuda::get_driver().cuMemGetAddressRange(&base, &size, address) == 0) {
        begin_ = reinterpret_cast<uintptr_t>(base);
        end_ = begin_ + size;
      } else {  // Host memory.
        begin_ = position / kHugePageBytes * kHugePageBytes;
        end_ = begin_ + kHugePageBytes;
      }
    }
    return position > begin_;
  }

 private:
  uintptr_t begin_ = 0;
  uintptr_t end_ = 0;
};

}  // namespace

void CopyBatch::add(const std::byte* destination, const std::byte* source, int64_t size) {
  if (size > 0) copies_.push_back({destination, source, static_cast<size_t>(size)});
}

// The driver spends some microseconds on each copy of a batch. Allocators often place small tensors
// side by side, and those are merged into one copy.
void CopyBatch::submit(const CudaStream& stream) {
  const cuda::ContextScope scope(stream.device);
  std::vector<cuda::Address> destinations;
  std::vector<cuda::Address> sources;
  std::vector<size_t> sizes;
  AllocationCursor destination_cursor;
  AllocationCursor source_cursor;
  Copy previous{};
  for (const Copy& copy : std::exchange(copies_, {})) {
    if (copy.destination == previous.destination + previous.size &&
        copy.source == previous.source + previous.size &&
        destination_cursor.is_interior(copy.destination) &&
        source_cursor.is_interior(copy.source)) {
      sizes.back() += copy.size;
    } else {
      destinations.push_back(copy.destination);
      sources.push_back(copy.source);
      sizes.push_back(copy.size);
    }
    previous = copy;
  }

  const cuda::Driver& driver = cuda::get_driver();
  const auto check_copy = [&](cuda::Result result) {
    cuda::check(result, "copy to or from", stream.device);
  };
  if (driver.cuMemcpyBatchAsync != nullptr && sizes.size() > 1) {
    cuda::CopyAttributes attributes;
    size_t first_index = 0;
    size_t failed_index = 0;
    return check_copy(driver.cuMemcpyBatchAsync(destinations.data(), sources.data(), sizes.data(),
                                                sizes.size(), &attributes, &first_index, 1,
                                                &failed_index, stream.handle));
  }
  for (size_t i = 0; i < sizes.size(); ++i) {
    check_copy(driver.cuMemcpyAsync(destinations[i], sources[i], sizes[i], stream.handle));
  }
}

}  // namespace ckpt
