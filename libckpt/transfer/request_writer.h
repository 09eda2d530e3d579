// The write pipeline. A format describes its files as a sequence of requests, and the pipeline
// fills them in parallel, assigns their offsets and writes them.
#pragma once

#include <functional>
#include <set>
#include <span>
#include <vector>

#include "ckpt/storage/storage.h"
#include "device/transfer_worker.h"

namespace ckpt {

struct WriteRequests {
  /// New, empty files. Request i is appended to file i modulo their number.
  std::vector<WritableFile*> files{};
  /// The size of each request before compression.
  std::vector<int64_t> sizes{};
  /// Whether `fill` may return fewer bytes than `sizes` gives.
  bool is_compressed = false;

  /// Returns the bytes of a request, aligned for direct I/O. Their size is a multiple of
  /// kDirectAlignment, except in the last request of a file. Called on any thread.
  std::function<std::span<std::byte>(size_t index, TransferWorker& worker)> fill{};
  /// Called on the same thread before the write, when `fill` has returned for all earlier requests.
  /// May modify `bytes`, and must not throw.
  std::function<void(size_t index, int64_t file_offset, std::span<std::byte> bytes)> before_write{};

  std::set<Device> devices{};  ///< The devices that `fill` copies from.
  WorkerLimits limits{};
};

/// Writes all requests, and returns the size of each file. Does not sync or close the files.
///
/// Each byte is written once, with no gaps. Writes run concurrently, but one starts only when all
/// earlier ones are certain to, so a sequential file can order them by blocking.
std::vector<int64_t> write_requests(const WriteRequests& requests, const Streams& streams,
                                    const ProgressCallback& on_progress);

}  // namespace ckpt
