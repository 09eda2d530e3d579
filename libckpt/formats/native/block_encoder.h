#pragma once

#include <functional>
#include <memory>
#include <set>
#include <span>

#include "ckpt/state/source.h"
#include "ckpt/storage/storage.h"
#include "device/transfer_worker.h"
#include "planning/save/part_plan.h"

namespace ckpt {

/// A file of a rank, and its index among that rank's files.
struct PartFile {
  std::unique_ptr<WritableFile> file;
  uint32_t part = 0;
};

/// Copies, compresses and digests the blocks of a PartPlan, and sets their extents in it.
class BlockEncoder {
 public:
  using Blocks = std::span<const PartPlan::Block>;

  /// If `source` is not null, the elements are read from it, by PartPlan::view_tensors, and the
  /// plan's views give only their boxes. All arguments must outlive this.
  BlockEncoder(PartPlan& plan, const Streams& streams, const ProgressCallback& on_progress,
               Source* source);

  /// Writes `blocks`, striped over the empty `files`. Returns the size of each file.
  std::vector<int64_t> write_blocks(Blocks blocks, std::span<const PartFile> files);

  /// Sets only the size and digest of each block's extent. Then calls `on_digested` for each batch
  /// of blocks, on any thread, with an idle worker.
  void compute_digests(Blocks blocks,
                       const std::function<void(Blocks, TransferWorker&)>& on_digested);

 private:
  /// Returns true if the block is copied together with its neighbours, before any is encoded.
  [[nodiscard]] bool is_batched(const PartPlan::Block& block) const;
  void gather_batched_blocks(const BlockSpan& span, TransferWorker& worker);

  /// Returns the stored bytes of `span`, in the worker's buffer. The extents are relative to them.
  std::span<std::byte> encode_span(const BlockSpan& span, TransferWorker& worker);

  PartPlan& plan_;
  const Streams& streams_;
  const ProgressCallback& on_progress_;
  Source* source_;
  std::set<Device> devices_;
};

}  // namespace ckpt
