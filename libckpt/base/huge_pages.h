#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

namespace ckpt {

inline constexpr size_t kHugePageBytes = 2 << 20;

/// Requests huge pages for memory that is about to be completely overwritten: faulting in new
/// memory by small pages takes longer than filling it. Returns false if `size` is too small to
/// benefit.
inline bool advise_huge_pages(void* data, size_t size) {
  if (size < 2 * kHugePageBytes) return false;
  const size_t padding = -reinterpret_cast<uintptr_t>(data) % kHugePageBytes;
  madvise(static_cast<std::byte*>(data) + padding,
          (size - padding) / kHugePageBytes * kHugePageBytes, MADV_HUGEPAGE);
  return true;
}

}  // namespace ckpt
