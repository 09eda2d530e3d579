// The copies of a snapshot whose source tensors are in host memory.
#pragma once

#include <span>

#include "ckpt/tensor/view.h"

namespace ckpt {

struct HostCopy {
  View source;
  std::byte* destination = nullptr;  ///< Receives the elements in row-major order.
};

/// Runs the copies on several threads. With `may_be_unmapped`, every source must be dense, and one
/// that is unmapped meanwhile leaves its destination incomplete instead of crashing the process.
void copy_host_tensors(std::span<const HostCopy> copies, bool may_be_unmapped);

}  // namespace ckpt
