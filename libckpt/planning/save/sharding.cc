#include "planning/save/sharding.h"

#include <algorithm>
#include <optional>
#include <tuple>
#include <utility>

namespace ckpt {
namespace {

// Appends to `remainder` the boxes that cover `box` minus `hole`.
void subtract_box(Box box, const Box& hole, std::vector<Box>& remainder) {
  const std::optional<Box> intersection = intersect(box, hole);
  if (!intersection) return remainder.push_back(box);
  for (int d = 0; d < std::ssize(box.shape); ++d) {
    const int64_t begin = intersection->offset[d];
    const int64_t end = begin + intersection->shape[d];
    const int64_t box_end = box.offset[d] + box.shape[d];
    if (box.offset[d] < begin) remainder.push_back(slice_dimension(box, d, box.offset[d], begin));
    if (end < box_end) remainder.push_back(slice_dimension(box, d, end, box_end));
    box = slice_dimension(box, d, begin, end);
  }
}

// Removes from each region its intersection with earlier regions. Regions are sorted by offset, so
// one that ends before another starts in the first dimension intersects no later one either.
void trim_overlaps(Sharding& sharding) {
  const std::vector<Sharding::Region> regions = std::move(sharding.regions);
  sharding.regions.clear();
  std::vector<const Sharding::Region*> earlier;
  for (const Sharding::Region& region : regions) {
    std::erase_if(earlier, [&](const Sharding::Region* other) {
      return other->box.offset[0] + other->box.shape[0] <= region.box.offset[0];
    });
    std::vector<Box> remaining = {region.box};
    for (const Sharding::Region* other : earlier) {
      const std::optional<Box> intersection = intersect(region.box, other->box);
      if (!intersection) continue;
      for (const size_t shard : region.shards)
        sharding.overlaps.push_back({*intersection, other->shards[0], shard});
      for (const Box& box : std::exchange(remaining, {}))
        subtract_box(box, *intersection, remaining);
    }
    for (const Box& box : remaining)
      sharding.regions.push_back({box, box == region.box, region.shards});
    earlier.push_back(&region);
  }
}

bool is_tiling(const Sharding& sharding, const Dims& shape) {
  std::vector<Box> boxes;
  boxes.reserve(sharding.regions.size());
  for (const Sharding::Region& region : sharding.regions) boxes.push_back(region.box);
  return is_exact_cover(boxes, Box::from_shape(shape));
}

}  // namespace

Sharding find_sharding(std::span<const Box> shards, const Dims& shape) {
  std::vector<size_t> order;
  for (size_t i = 0; i < shards.size(); ++i) {
    if (count_elements(shards[i].shape) > 0) order.push_back(i);
  }
  std::ranges::stable_sort(order, {},
                           [&](size_t i) { return std::tie(shards[i].offset, shards[i].shape); });
  Sharding sharding;
  for (const size_t i : order) {
    if (sharding.regions.empty() || sharding.regions.back().box != shards[i]) {
      sharding.regions.push_back({shards[i], true, {}});
    }
    sharding.regions.back().shards.push_back(i);
  }
  sharding.is_complete = is_tiling(sharding, shape);
  if (!sharding.is_complete && !shape.empty()) {
    trim_overlaps(sharding);
    sharding.is_complete = is_tiling(sharding, shape);
  }
  return sharding;
}

}  // namespace ckpt
