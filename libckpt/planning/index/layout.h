#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "ckpt/tensor/box.h"

namespace ckpt {

/// One stored box of a tensor, and the index page that locates its bytes.
struct Placement {
  Box box;
  uint32_t page = 0;

  bool operator==(const Placement&) const = default;
};

/// `count` boxes of the same shape, whose offsets and page indices have constant strides.
struct Run {
  Placement first;
  Dims step;
  int32_t page_step = 0;
  int64_t count = 1;

  [[nodiscard]] Placement at(int64_t index) const;
};

/// The partition of a tensor into stored boxes. An even split over any number of ranks is one run.
using Layout = std::vector<Run>;

Layout make_layout(std::span<const Placement> placements);

/// A deduplicated list of layouts.
class LayoutTable {
 public:
  /// Returns the layout's index.
  uint32_t add(std::span<const Placement> placements);

  std::vector<Layout> layouts;

 private:
  std::map<Dims, uint32_t> indices_;
};

/// Returns the placements that intersect `box`, in time linear in the runs and the results.
std::vector<Placement> find_intersecting(const Layout& layout, const Box& box);

int64_t count_placements(const Layout& layout);

}  // namespace ckpt
