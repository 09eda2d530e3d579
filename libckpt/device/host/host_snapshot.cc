#include "device/host/host_snapshot.h"

#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "base/parallel.h"
#include "device/device_backend.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace ckpt {
namespace {

constexpr int64_t kCacheLine = 64;
constexpr int64_t kTaskBytes = 8 << 20;

struct CopyRange {
  const HostCopy* copy;
  int64_t begin;
  int64_t size;
};

// memcpy() bypasses the CPU's caches only for sizes far above kTaskBytes. Streaming stores avoid
// reading the destination first, and do not evict the training threads' cache lines.
void copy_with_streaming_stores(std::byte* destination, const std::byte* source, int64_t size) {
  int64_t offset = 0;
#ifdef __SSE2__
  constexpr int64_t kMinBytes = 16 << 10;
  if (size >= kMinBytes && reinterpret_cast<uintptr_t>(destination) % kCacheLine == 0) {
    for (; offset + kCacheLine <= size; offset += kCacheLine) {
      const auto* input = reinterpret_cast<const __m128i*>(source + offset);
      auto* output = reinterpret_cast<__m128i*>(destination + offset);
      for (int i = 0; i < 4; ++i) _mm_stream_si128(output + i, _mm_loadu_si128(input + i));
    }
    _mm_sfence();
  }
#endif
  std::memcpy(destination + offset, source + offset, size - offset);
}

// For memory that its owner may free meanwhile, as PyTorch does in share_memory_(). The kernel then
// returns a short count instead of raising SIGSEGV, and the owner reports the tensor as changed.
void copy_if_mapped(std::byte* destination, std::byte* source, int64_t size) {
  const iovec output{destination, static_cast<size_t>(size)};
  const iovec input{source, static_cast<size_t>(size)};
  const bool is_copied = process_vm_readv(getpid(), &output, 1, &input, 1, 0) == size;
  // Sandboxes reject the call, and it cannot access memory that a driver maps.
  const size_t page_offset = reinterpret_cast<uintptr_t>(source) % getpagesize();
  if (!is_copied && msync(source - page_offset, page_offset + size, MS_ASYNC) == 0)
    std::memcpy(destination, source, size);
}

}  // namespace

void copy_host_tensors(std::span<const HostCopy> copies, bool may_be_unmapped) {
  std::vector<std::vector<CopyRange>> tasks;
  int64_t task_bytes = kTaskBytes;
  for (const HostCopy& copy : copies) {
    const int64_t total_bytes = copy.source.bytes();
    for (int64_t begin = 0; begin < total_bytes; begin += kTaskBytes) {
      if (task_bytes >= kTaskBytes) {
        tasks.emplace_back();
        task_bytes = 0;
      }
      tasks.back().push_back({&copy, begin, std::min(kTaskBytes, total_bytes - begin)});
      task_bytes += tasks.back().back().size;
    }
  }
  const auto run_task = [&](size_t task, size_t /*worker*/) {
    for (const auto& [copy, begin, size] : tasks[task]) {
      std::byte* destination = copy->destination + begin;
      if (!copy->source.is_dense()) {
        get_host_backend().gather(copy->source, begin, size, destination);
      } else if (may_be_unmapped) {
        copy_if_mapped(destination, copy->source.data + begin, size);
      } else {
        copy_with_streaming_stores(destination, copy->source.data + begin, size);
      }
    }
  };
  parallel_for(tasks.size(), get_cpu_worker_count(), {}, run_task);
}

}  // namespace ckpt
