#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "ckpt/state/state.h"
#include "codec/digest.h"

namespace ckpt {

/// A rank's tree split into units, the values that ranks compare: a tensor, a PerRank, or a
/// non-tensor value. Lists the units and their ancestors in pre-order.
class FlatTree {
 public:
  struct Entry {
    const Node* node = nullptr;
    bool is_unit = false;
    size_t end = 0;  ///< The index after its last descendant.
  };

  /// `tree` must outlive this object.
  explicit FlatTree(const Node& tree);

  [[nodiscard]] const Entry& operator[](size_t index) const { return entries_[index]; }
  [[nodiscard]] size_t size() const { return entries_.size(); }

  /// Returns the entry indices of the children of the container at `index`.
  [[nodiscard]] std::vector<size_t> children(size_t index) const;

  /// Returns a digest that is equal on ranks whose states differ only in values, devices and
  /// shards.
  [[nodiscard]] Digest signature(std::span<const Tensor> tensors) const;

 private:
  void add(const Node& node, bool unit);

  std::vector<Entry> entries_;
};

}  // namespace ckpt
