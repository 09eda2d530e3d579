#pragma once

#include <memory>
#include <vector>

#include "ckpt/planning/options.h"
#include "ckpt/state/source.h"
#include "ckpt/storage/storage.h"

namespace ckpt::cli {

/// The checkpoints of one command, with --include and --exclude applied.
class FilteredSources {
 public:
  /// Throws kInvalid for a glob that matches no name in any of the checkpoints.
  FilteredSources(const std::vector<Path>& paths, const NameFilter& filter);

  [[nodiscard]] Source& get_unfiltered(size_t index) const { return *unfiltered_[index]; }
  [[nodiscard]] Source& get_filtered(size_t index) const {
    return filtered_.empty() ? *unfiltered_[index] : *filtered_[index];
  }

 private:
  std::vector<std::unique_ptr<Source>> unfiltered_;
  std::vector<std::unique_ptr<Source>> filtered_;  // Empty if the filter is.
};

}  // namespace ckpt::cli
