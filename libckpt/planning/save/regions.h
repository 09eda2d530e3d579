#pragma once

#include <cstdint>
#include <vector>

#include "ckpt/state/state.h"

namespace ckpt {

/// Boxes of one rank's tensors, to write or to digest. Flat, because rank 0 holds those of all
/// ranks.
struct Regions {
  struct Item {
    int32_t tensor = 0;  ///< The ID in the rank's state.
    int32_t view = 0;
    int32_t stored_as = 0;  ///< The ID in the manifest.
    int32_t box = -1;  ///< The index of its offset and shape in `boxes`, or -1 for the full view.
  };

  /// `box` is null for the full view.
  void add(Item item, const Box* box) {
    if (box != nullptr) {
      item.box = static_cast<int32_t>(boxes.size());
      append_box(boxes, *box);
    }
    items.push_back(item);
  }

  [[nodiscard]] View view(const Item& item, const State& state) const {
    const View& full_view = state.tensors[item.tensor].views[item.view];
    return item.box < 0 ? full_view
                        : full_view.slice(read_box(&boxes[item.box], full_view.strides.size()));
  }

  static void append_box(Dims& numbers, const Box& box) {
    numbers.insert(numbers.end(), box.offset.begin(), box.offset.end());
    numbers.insert(numbers.end(), box.shape.begin(), box.shape.end());
  }

  static Box read_box(const int64_t* numbers, size_t dimension_count) {
    return {{numbers, numbers + dimension_count},
            {numbers + dimension_count, numbers + 2 * dimension_count}};
  }

  std::vector<Item> items;
  Dims boxes;
};

}  // namespace ckpt
