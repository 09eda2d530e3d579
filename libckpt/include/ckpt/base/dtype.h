#pragma once

#include <string>

namespace ckpt {

/// An element type. The core copies elements without interpreting them, so any name is valid.
struct DType {
  std::string name;  ///< PyTorch's name without "torch.": "bfloat16".
  int size = 1;      ///< Bytes per element: 1, 2, 4, 8 or 16.

  bool operator==(const DType&) const = default;
};

}  // namespace ckpt
