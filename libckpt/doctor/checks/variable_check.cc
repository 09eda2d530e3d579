#include "doctor/checks/variable_check.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "base/strings.h"
#include "doctor/format_text.h"
#include "doctor/launch_info.h"
#include "doctor/messages.h"

namespace ckpt::doctor {
namespace {

using Findings = std::vector<Finding>;

int value_or(const OptionalEnvInt& setting, int fallback) {
  return setting ? setting->value : fallback;
}

// "SLURM_NNODES=1, SLURM_NTASKS=1, SLURM_NTASKS_PER_NODE=2"
std::string format_settings(std::initializer_list<OptionalEnvInt> settings) {
  std::vector<std::string> descriptions;
  for (const OptionalEnvInt& setting : settings) {
    if (setting && !std::ranges::contains(descriptions, setting->to_string())) {
      descriptions.push_back(setting->to_string());
    }
  }
  return join_truncated(descriptions);
}

std::string format_slurm_counts(const Slurm& slurm) {
  return format_settings({slurm.variables.nodes, slurm.variables.size, slurm.max_tasks_per_node});
}

// Returns the variables from which `launch` got its counts, in parentheses.
std::string format_launch_counts(const LaunchInfo& launch) {
  const bool by_slurm = launch.launcher == Launcher::kSrun || launch.launcher == Launcher::kNone;
  const std::string text = launch.launchers.slurm && by_slurm
                               ? format_slurm_counts(*launch.launchers.slurm)
                               : format_settings({launch.size, launch.nodes, launch.local_size});
  return fmt::format("({})", text.empty() ? "no launcher's variables are set" : text);
}

std::optional<int> get_expected_world_size(const Options& options) {
  if (options.nodes && options.devices_per_node) return *options.nodes * *options.devices_per_node;
  return options.world_size;
}

void check_ranges(const LaunchInfo& launch, Findings& findings) {
  const auto add = [&](std::string cause, std::string fix) {
    findings.push_back({"bad_variable", std::move(cause), std::move(fix)});
  };
  if (launch.rank && !launch.size) {
    return add(fmt::format("{} is set, but WORLD_SIZE is not.", launch.rank->to_string()),
               "Set WORLD_SIZE to the number of processes in the job.");
  }
  if (!launch.rank && launch.world_size() > 1) {
    return add(
        fmt::format("{} is set, but RANK is not.", launch.size->to_string()),
        "Start the job with torchrun, srun or mpirun, or give each process a RANK of its own.");
  }
  if (launch.world_size() == 0 || launch.world_size() > kMaxRankCount) {
    return add(fmt::format("{} is not between 1 and {}.", launch.size->to_string(), kMaxRankCount),
               "Set it to the number of processes in the job.");
  }
  for (const auto& [index, count] : {std::pair{launch.rank, launch.size},
                                     {launch.local_rank, launch.local_size},
                                     {launch.local_rank, launch.size},
                                     {launch.node, launch.nodes}}) {
    if (!index || !count || index->value < count->value) continue;
    return add(fmt::format("{} is not below {}.", index->to_string(), count->to_string()),
               fmt::format("Count {} from 0, or raise {}.", index->source, count->source));
  }
  const int64_t min_world_size =
      int64_t{value_or(launch.local_size, 1)} + value_or(launch.nodes, 1) - 1;
  if (launch.size && min_world_size > launch.size->value) {
    add(fmt::format("{} is too few processes for {}.", launch.size->to_string(),
                    format_settings({launch.nodes, launch.local_size})),
        fmt::format("Set {} to the number of processes on all nodes together.",
                    launch.size->source));
  } else if (value_or(launch.nodes, 0) == 1 && launch.local_size &&
             min_world_size != launch.world_size()) {
    add(fmt::format("{} is more processes than the one node has ({}).",
                    format_settings({launch.size}),
                    format_settings({launch.nodes, launch.local_size})),
        "Start more nodes, or set WORLD_SIZE to the number of processes on this one.");
  }
}

// Checks WORLD_SIZE against the enclosing srun or mpirun.
void check_nesting(const LaunchInfo& launch, Findings& findings) {
  const RankVariables* outer = find_outer_variables(launch.launchers);
  const RankVariables& inner = launch.launchers.torch;
  if (outer == nullptr || !outer->size || !inner.size) return;
  const char* name = launch.launchers.mpi ? "mpirun" : "srun";
  const int tasks = outer->size->value;
  if (launch.launcher == Launcher::kTorchrun) {
    // Only a warning: independent torchrun instances may be intended, and do not hang.
    if (!inner.nodes || inner.nodes->value >= tasks) return;
    findings.push_back(
        {"nested_launchers",
         fmt::format("{} started torchrun {} times ({}), but this run joins only {} of them ({}).",
                     name, tasks, outer->size->to_string(), inner.nodes->value,
                     inner.nodes->to_string()),
         "For one job, start one task on each node (--ntasks-per-node=1), and give torchrun the "
         "number of nodes as --nnodes.",
         false});
  } else if (launch.launcher != Launcher::kVariables && inner.size->value != tasks) {
    findings.push_back(
        {"world_size",
         fmt::format("{} started {} ({}), but the job has {}.", name, pluralize(tasks, "task"),
                     outer->size->to_string(), inner.size->to_string()),
         fmt::format("Set WORLD_SIZE=${} in each task, or {}.", outer->size->source,
                     suggest_launch_command(launch, inner.size->value, {}, {}))});
  }
}

void check_batch_script(const LaunchInfo& launch, const Options& options, Findings& findings) {
  if (!launch.in_slurm(Slurm::Role::kBatchScript) || options.world_size == 1) return;
  const Slurm& slurm = *launch.launchers.slurm;
  const int nodes = value_or(slurm.variables.nodes, 1);
  const int tasks =
      value_or(slurm.variables.size, std::max(nodes, value_or(slurm.max_tasks_per_node, 1)));
  // RANK=$SLURM_PROCID is 0 here. On one node, the script might start the other ranks itself.
  const bool rank_copied_from_slurm = launch.launcher == Launcher::kVariables && nodes > 1 &&
                                      launch.get_rank() == 0 && launch.world_size() == tasks;
  if (tasks > 1 && (!launch.rank || rank_copied_from_slurm)) {
    const int expected = get_expected_world_size(options).value_or(tasks);
    findings.push_back(
        {"no_srun",
         fmt::format("The job has {} ({}), but srun did not start this process. A batch script "
                     "runs once, so the other ranks never start.",
                     pluralize(tasks, "task"), format_slurm_counts(slurm)),
         expected == tasks
             ? "Put srun in front of the command. For a single process, ask for --ntasks=1."
             : fmt::format("Put srun in front of the command, and ask for --ntasks={0}, because "
                           "the job expects a world size of {0}.",
                           expected)});
  } else if (launch.launcher == Launcher::kTorchrun && value_or(launch.nodes, nodes) < nodes) {
    findings.push_back(
        {"idle_nodes",
         fmt::format("The job has {} nodes ({}), but torchrun uses {} ({}).", nodes,
                     format_slurm_counts(slurm), launch.nodes->value, launch.nodes->to_string()),
         fmt::format("Start it as: srun --ntasks-per-node=1 torchrun --nnodes={}.", nodes), false});
  }
}

// Checks Slurm's counts against each other.
void check_slurm(const LaunchInfo& launch, Findings& findings) {
  if (!launch.launchers.slurm ||
      (launch.launcher != Launcher::kSrun && launch.launcher != Launcher::kNone)) {
    return;
  }
  const Slurm& slurm = *launch.launchers.slurm;
  const auto& [rank, size, local_rank, local_size, node, nodes] = slurm.variables;
  if (!size || slurm.role == Slurm::Role::kInteractive) return;
  const int64_t layout_task_count =
      std::accumulate(slurm.step_layout.begin(), slurm.step_layout.end(), int64_t{0});
  if (layout_task_count != 0 && layout_task_count != size->value) {
    findings.push_back({"slurm_counts",
                        fmt::format("SLURM_STEP_TASKS_PER_NODE adds up to {}, not to {}.",
                                    pluralize(layout_task_count, "task"), size->to_string()),
                        "Leave Slurm's variables as srun sets them."});
  } else if (nodes && nodes->value > 0 && slurm.max_tasks_per_node) {
    const int64_t capacity = int64_t{nodes->value} * slurm.max_tasks_per_node->value;
    const bool too_many = size->value > capacity && layout_task_count == 0;
    // For an uneven layout, --ntasks-per-node is an upper bound. An even layout below it is
    // suspect.
    const bool too_few = size->value < capacity && size->value % nodes->value == 0 &&
                         !std::ranges::contains(slurm.step_layout, slurm.max_tasks_per_node->value);
    // A step can be smaller than its job, and still inherits the job's --ntasks-per-node.
    if (!too_many && (!too_few || (slurm.job_is_larger && findings.empty()))) return;
    findings.push_back(
        {"slurm_counts",
         fmt::format("Slurm's counts disagree ({}): {} of {} each make {}, but the job has {}.",
                     format_slurm_counts(slurm), pluralize(nodes->value, "node"),
                     pluralize(slurm.max_tasks_per_node->value, "task"), capacity, size->value),
         fmt::format("Set --ntasks={}, or omit --ntasks so that --ntasks-per-node decides.",
                     capacity),
         too_many});
  }
}

void check_expectations(const LaunchInfo& launch, const Options& options, Findings& findings) {
  const std::optional<int> ranks = get_expected_world_size(options);
  const std::optional<int> nodes = options.nodes;
  const std::optional<int> per_node = options.devices_per_node;
  const auto add = [&](const char* code, const std::string& expected, const std::string& actual) {
    findings.push_back({code,
                        fmt::format("The job expects {}, but {} {}.", expected, actual,
                                    format_launch_counts(launch)),
                        fmt::format("Change what the job expects, or {}.",
                                    suggest_launch_command(launch, ranks, nodes, per_node))});
  };
  const int size = launch.world_size();
  if (ranks && *ranks != size) {
    std::string expected = pluralize(*ranks, "rank");
    if (nodes && per_node) {
      expected +=
          fmt::format(" ({} of {})", pluralize(*nodes, "node"), pluralize(*per_node, "device"));
    }
    return add("world_size", expected,
               fmt::format("the launch has {}", pluralize(size, "process")));
  }
  const bool is_single_node = value_or(launch.local_size, 1) == size;
  if (const int actual = value_or(launch.nodes, is_single_node ? 1 : 0);
      nodes && actual != 0 && actual != *nodes) {
    return add("nodes", pluralize(*nodes, "node"), fmt::format("the launch has {}", actual));
  }
  if (!per_node) return;
  std::vector<int> layout{value_or(launch.local_size, size == 1 ? 1 : *per_node)};
  if (launch.launcher == Launcher::kSrun && !launch.launchers.slurm->step_layout.empty()) {
    layout = launch.launchers.slurm->step_layout;
  }
  const std::string expected = pluralize(*per_node, "device") + " on each node";
  const auto mismatch =
      std::ranges::find_if(layout, [&](int n) { return n != options.devices_per_node; });
  if (mismatch != layout.end()) {
    add("devices_per_node", expected,
        fmt::format(
            "{} has {}",
            layout.size() == 1 ? "this node" : fmt::format("node {}", mismatch - layout.begin()),
            pluralize(*mismatch, "process")));
  } else if (size % *per_node != 0 ||
             size / *per_node != value_or(launch.nodes, size / *per_node)) {
    add("devices_per_node", expected, fmt::format("the launch has {}", pluralize(size, "process")));
  }
}

}  // namespace

std::string format_launch_info(const LaunchInfo& launch) {
  return fmt::format("{}, {} {}", launch.get_launcher_name(),
                     pluralize(launch.world_size(), "rank"), format_launch_counts(launch));
}

std::vector<Finding> validate_variables(const LaunchInfo& launch, const Options& options) {
  // Stop at the first error, because it usually causes those that later checks would report.
  Findings findings;
  const auto has_no_errors = [&] { return std::ranges::none_of(findings, &Finding::fatal); };
  check_batch_script(launch, options, findings);
  if (has_no_errors()) check_nesting(launch, findings);
  if (has_no_errors()) check_ranges(launch, findings);
  if (has_no_errors()) check_expectations(launch, options, findings);
  check_slurm(launch, findings);
  return findings;
}

}  // namespace ckpt::doctor
