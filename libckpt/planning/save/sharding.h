#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "ckpt/tensor/box.h"

namespace ckpt {

/// How a list of shards covers a tensor. Shards are identified by their index in that list.
struct Sharding {
  /// A box to store, and the shards that contain it.
  struct Region {
    Box box;
    bool is_full_shard = true;  ///< Whether `box` equals the box of each of `shards`.
    std::vector<size_t> shards;
  };

  /// A box in which two different shards overlap.
  struct Overlap {
    Box box;
    size_t first = 0;
    size_t second = 0;
  };

  std::vector<Region> regions;  ///< Disjoint.
  std::vector<Overlap> overlaps;
  bool is_complete = false;  ///< Whether `regions` leave no gap.
};

/// Ignores empty shards. Takes O(n log n) time unless shards overlap partially.
Sharding find_sharding(std::span<const Box> shards, const Dims& shape);

}  // namespace ckpt
