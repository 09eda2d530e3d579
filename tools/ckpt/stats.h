#pragma once

#include <limits>
#include <optional>
#include <span>
#include <vector>

#include "entries.h"

namespace ckpt::cli {

/// Statistics of real values, or of the magnitudes of complex values. `min`, `max` and `sum` cover
/// only the finite values.
struct Stats {
  double min = std::numeric_limits<double>::infinity();
  double max = -std::numeric_limits<double>::infinity();
  long double sum = 0;
  int64_t finite_count = 0;
  int64_t nan_count = 0;
  int64_t inf_count = 0;

  void add(const Stats& other);
  [[nodiscard]] double mean() const { return static_cast<double>(sum / finite_count); }
};

/// Returns each entry's statistics over all ranks, or nullopt for a non-tensor value or a dtype
/// that cannot be converted to double.
std::vector<std::optional<Stats>> compute_stats(Source& source, std::span<const Entry> entries);

}  // namespace ckpt::cli
