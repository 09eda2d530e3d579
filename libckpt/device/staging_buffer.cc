#include "device/staging_buffer.h"

#include <map>
#include <mutex>
#include <vector>

#include "base/per_process.h"

namespace ckpt {
namespace {

struct BufferPool {
  std::mutex mutex;
  std::map<int64_t, std::vector<std::unique_ptr<HostBuffer>>> idle_buffers;  // By size.
};

}  // namespace

StagingBuffer::StagingBuffer(int64_t size) {
  auto& pool = get_process_singleton<BufferPool>();
  const std::lock_guard guard(pool.mutex);
  std::vector<std::unique_ptr<HostBuffer>>& buffers = pool.idle_buffers[size];
  if (buffers.empty()) buffers.push_back(std::make_unique<HostBuffer>(size));
  buffer_ = std::move(buffers.back());
  buffers.pop_back();
}

StagingBuffer::~StagingBuffer() {
  auto& pool = get_process_singleton<BufferPool>();
  const std::lock_guard guard(pool.mutex);
  pool.idle_buffers[size()].push_back(std::move(buffer_));
}

}  // namespace ckpt
