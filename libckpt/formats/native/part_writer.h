#pragma once

#include "ckpt/state/source.h"
#include "ckpt/storage/storage.h"
#include "planning/save/part_plan.h"

namespace ckpt {

/// Writes a rank's blocks and then its index pages to its part file in `transaction`, and makes
/// them durable. Creates extra files for striping, or for the blocks shared with the checkpoint
/// `reuse_from`. Creates no file if `plan` is empty. For `source`, see BlockEncoder.
WriteResult write_part(PartPlan plan, WriteTransaction& transaction, int rank,
                       const Path& reuse_from, Storage& storage, const Streams& streams,
                       const ProgressCallback& on_progress, Source* source = nullptr);

}  // namespace ckpt
