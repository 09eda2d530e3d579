#include "manager/retention.h"

#include <cmath>
#include <ranges>
#include <set>
#include <utility>

#include "base/throw_error.h"

namespace ckpt {
namespace {

// Groups the steps by each (metric, maximize) criterion by which they have been ranked.
std::map<std::pair<std::string, bool>, History> group_by_criterion(const History& history,
                                                                   const Retention& retention) {
  std::map<std::pair<std::string, bool>, History> groups;
  const bool has_best = !retention.best.empty();
  for (const auto& [step, metadata] : history) {
    if (!metadata) continue;
    const auto add_step = [&](const std::string& metric, bool maximize) {
      groups[{metric, maximize}].emplace(step, metadata);
    };
    if (has_best) add_step(retention.best, retention.mode == Retention::Mode::kMax);
    if (metadata->info) {
      if (!metadata->info->best_metric.empty()) {
        add_step(metadata->info->best_metric, metadata->info->maximize);
      }
    } else if (has_best && !metadata->metrics.contains(retention.best)) {
      // Releases up to 0.2 did not record `best` and `mode`, so any combination is possible.
      for (const std::string& metric : metadata->metrics | std::views::keys) {
        add_step(metric, false);
        add_step(metric, true);
      }
    }
  }
  return groups;
}

}  // namespace

void validate_retention(const Retention& retention) {
  for (const auto& [name, value] :
       {std::pair("keep", retention.keep), {"keep_every", retention.keep_every}}) {
    if (value && *value < 1) {
      throw_error(ErrorCode::kInvalid, "{} is {}. Pass 1 or more, or omit it.", name, *value);
    }
  }
}

std::optional<int64_t> find_best_step(const History& history, const std::string& metric,
                                      bool maximize) {
  std::optional<int64_t> best_step;
  double min_cost = 0;
  for (const auto& [step, metadata] : history) {
    if (!metadata || !metadata->metrics.contains(metric)) continue;
    if (metadata->info && !metadata->info->nan_parameter.empty()) continue;
    const double cost = metadata->metrics.at(metric) * (maximize ? -1 : 1);
    if (std::isnan(cost) || (best_step && cost >= min_cost)) continue;
    best_step = step;
    min_cost = cost;
  }
  return best_step;
}

std::vector<int64_t> select_steps_to_delete(const History& history, const Retention& retention,
                                            const std::function<bool(int64_t step)>& is_nan_free) {
  std::vector<int64_t> steps;
  if (!retention.keep || std::ssize(history) <= *retention.keep) return steps;
  std::set<int64_t> protected_steps;
  for (const auto& [criterion, group] : group_by_criterion(history, retention)) {
    const std::optional<int64_t> best = find_best_step(group, criterion.first, criterion.second);
    if (best) protected_steps.insert(*best);
  }
  for (const int64_t step : history | std::views::keys | std::views::reverse) {
    if (!is_nan_free(step)) continue;
    protected_steps.insert(step);
    break;
  }
  for (const auto& [step, metadata] :
       history | std::views::take(std::ssize(history) - *retention.keep)) {
    const bool is_periodic = retention.keep_every && step % *retention.keep_every == 0;
    const bool may_be_best = !metadata && !retention.best.empty();
    if (!is_periodic && !may_be_best && !protected_steps.contains(step)) steps.push_back(step);
  }
  return steps;
}

}  // namespace ckpt
