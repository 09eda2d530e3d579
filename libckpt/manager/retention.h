// Decides which steps to delete. Performs no I/O.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "ckpt/manager/manager.h"
#include "planning/index/manifest.h"

namespace ckpt {

/// The fields of a step's manifest that retention uses.
struct StepMetadata {
  uint64_t id = 0;
  Metrics metrics{};
  std::optional<StepInfo> info{};
};

/// The metadata of each step, or nullopt for a step whose manifest cannot be read.
using History = std::map<int64_t, std::optional<StepMetadata>>;

/// Throws kInvalid if `keep` or `keep_every` is less than 1.
void validate_retention(const Retention& retention);

/// Returns the step with the best value of `metric`; the earliest, if several are equal. Ignores
/// steps that lack the metric or have NaN for it.
std::optional<int64_t> find_best_step(const History& history, const std::string& metric,
                                      bool maximize);

/// Returns the steps of `history` that `retention` does not keep. In addition to the steps that it
/// selects, these are kept:
///   - the newest step for which `is_nan_free`, which is called from the newest step backwards;
///   - the best step by each `best` and `mode` that an earlier Manager recorded;
///   - steps that may be the best, because their manifest is unreadable or records no `best`.
std::vector<int64_t> select_steps_to_delete(const History& history, const Retention& retention,
                                            const std::function<bool(int64_t step)>& is_nan_free);

}  // namespace ckpt
