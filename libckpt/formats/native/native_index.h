#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "formats/native/part_files.h"
#include "planning/index/page.h"

namespace ckpt {

/// The index of a native checkpoint: its manifest, and its pages, which are read on demand. The
/// tensors of per-rank values get ids after the manifest's as their pages are read. Thread-safe.
class NativeIndex {
 public:
  /// Both arguments must outlive this.
  NativeIndex(const Manifest& manifest, PartFiles& parts) : manifest_(manifest), parts_(parts) {}

  [[nodiscard]] const TensorInfo& get_tensor(TensorId id) const;
  [[nodiscard]] int64_t count_chunks(TensorId id) const;

  /// `name` is the entry that needs the page, for error messages.
  const Page& load_page(uint32_t index, const std::string& name);

  /// Returns null if `rank` has no value in `slot`.
  const Node* find_rank_value(int64_t slot, int rank, const std::string& name);

  /// Appends the blocks that hold elements of `box`. They point to `name` and `destination`. A
  /// block that also holds other elements is marked as shared.
  void find_blocks(TensorId id, const Box& box, const std::string& name, const View* destination,
                   std::vector<BlockRead>& blocks);

 private:
  struct PerRankTensor {
    const TensorInfo* info;
    uint32_t page;
    TensorId id_in_page;
  };

  /// Returns null for a tensor of the manifest.
  [[nodiscard]] const PerRankTensor* find_per_rank_tensor(TensorId id) const;
  Page read_page(const Extent& extent, const std::string& name);

  const Manifest& manifest_;
  PartFiles& parts_;
  mutable std::mutex mutex_;
  std::map<uint32_t, Page> pages_;
  std::deque<PerRankTensor> per_rank_tensors_;
};

}  // namespace ckpt
