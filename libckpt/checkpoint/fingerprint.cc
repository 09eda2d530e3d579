#include "checkpoint/fingerprint.h"

#include <algorithm>
#include <set>
#include <vector>

#include "base/parallel.h"
#include "device/transfer_worker.h"
#include "planning/index/manifest.h"

namespace ckpt {
namespace {

struct ViewRange {
  const View* view;
  int64_t begin;
  int64_t size;
};

std::vector<Digest> compute_range_digests(const std::vector<ViewRange>& ranges,
                                          const Streams& streams,
                                          const ProgressCallback& on_progress) {
  std::set<Device> devices;
  std::vector<size_t> batch_starts;  // Each batch fits a worker's buffer.
  int64_t used_bytes = StagingBuffer::kBytes;
  for (size_t i = 0; i < ranges.size(); used_bytes += ranges[i++].size) {
    devices.insert(ranges[i].view->device);
    if (used_bytes + ranges[i].size <= StagingBuffer::kBytes) continue;
    batch_starts.push_back(i);
    used_bytes = 0;
  }
  batch_starts.push_back(ranges.size());

  std::vector<Digest> digests(ranges.size());
  run_transfers(batch_starts.size() - 1, devices, streams, on_progress,
                [&](size_t batch, TransferWorker& worker) {
                  std::vector<const std::byte*> sources;
                  std::byte* staged_bytes = worker.buffer();
                  for (size_t i = batch_starts[batch]; i < batch_starts[batch + 1]; ++i) {
                    const auto& [view, begin, size] = ranges[i];
                    const bool is_contiguous = is_contiguous_host_view(*view);
                    if (!is_contiguous) worker.gather(*view, begin, size, staged_bytes);
                    sources.push_back(is_contiguous ? view->data + begin : staged_bytes);
                    staged_bytes += size;
                  }
                  worker.wait();
                  for (size_t i = batch_starts[batch]; i < batch_starts[batch + 1]; ++i) {
                    digests[i] = compute_digest(sources[i - batch_starts[batch]], ranges[i].size);
                    add_progress(ranges[i].size);
                  }
                });
  return digests;
}

}  // namespace

std::vector<Digest> compute_fingerprints(std::span<const View> views, const Streams& streams,
                                         const ProgressCallback& on_progress) {
  std::vector<ViewRange> ranges;
  std::vector<size_t> ends;
  for (const View& view : views) {
    const int64_t bytes = view.bytes();
    for (int64_t begin = 0; begin < bytes; begin += kBlockBytes) {
      ranges.push_back({&view, begin, std::min(kBlockBytes, bytes - begin)});
    }
    ends.push_back(ranges.size());
  }
  const std::vector<Digest> digests = compute_range_digests(ranges, streams, on_progress);
  std::vector<Digest> result;
  size_t begin = 0;
  for (const size_t end : ends) {
    result.push_back(compute_digest(digests.data() + begin, (end - begin) * sizeof(Digest)));
    begin = end;
  }
  return result;
}

}  // namespace ckpt
