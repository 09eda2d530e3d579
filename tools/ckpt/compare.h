#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ckpt/state/source.h"

namespace ckpt::cli {

/// a and b are equal within the tolerance if |a - b| <= absolute + relative * |b|, or both are NaN.
struct Tolerance {
  double absolute = 0;
  double relative = 0;
};

struct Difference {
  std::string name;
  std::string kind;  ///< "only_in_a", "only_in_b", "type", "shape", "dtype", "value" or "elements".
  std::string a{};   ///< One-line summaries of the two entries.
  std::string b{};
  int64_t count = 0;  ///< For "elements": how many of the `total` elements differ.
  int64_t total = 0;
  double max_abs_diff = 0;  ///< The maximum |a - b| over the differing elements.
  Dims first_index{};       ///< The index of the first differing element.
};

struct Comparison {
  int64_t tensor_count = 0;  ///< The counts cover entries present in both sources.
  int64_t value_count = 0;
  std::vector<Difference> differences;
};

/// Compares entries by name, ignoring devices, ties, sharding and container types. Without
/// `tolerance`, values must be bit-identical; with it, different floating-point dtypes are compared
/// by value.
Comparison compare_sources(Source& a, Source& b, std::optional<Tolerance> tolerance);

}  // namespace ckpt::cli
