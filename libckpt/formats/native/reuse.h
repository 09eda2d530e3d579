#pragma once

#include <vector>

#include "formats/native/block_encoder.h"

namespace ckpt {

struct Reuse {
  std::vector<int64_t> linked_sizes;  ///< Of the rank's files 1, 2 and so on, which are reused.
  /// Unchanged blocks of files that have mostly changed. They are written to a separate file, which
  /// the next save can reuse.
  std::vector<PartPlan::Block> unchanged;
  std::vector<PartPlan::Block> changed;
};

/// Points the blocks of `plan` at those that `rank` wrote into the checkpoint `previous`, where
/// their digests are equal and the stored bytes are intact, and adds the files that contain them to
/// `transaction`. Blocks that cannot be read or reused are left to be written.
Reuse reuse_blocks(PartPlan& plan, BlockEncoder& encoder, const Path& previous, int rank,
                   WriteTransaction& transaction, Storage& storage);

}  // namespace ckpt
