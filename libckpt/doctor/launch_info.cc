#include "doctor/launch_info.h"

#include <fmt/format.h>

#include <array>

#include "base/strings.h"
#include "doctor/messages.h"

namespace ckpt::doctor {
namespace {

void set_if_unset(OptionalEnvInt& setting, const OptionalEnvInt& fallback) {
  if (!setting) setting = fallback;
}

// Lightning's subprocess launcher sets NODE_RANK and LOCAL_RANK, but not RANK.
OptionalEnvInt derive_rank_from_node(const RankVariables& torch, const Options& options) {
  if (!torch.local_rank || !torch.node || !torch.size) return std::nullopt;
  int64_t per_node = options.devices_per_node.value_or(0);
  if (options.nodes) per_node = torch.size->value / *options.nodes;
  if (torch.local_size) per_node = torch.local_size->value;
  const int64_t rank = torch.node->value * per_node + torch.local_rank->value;
  if ((per_node == 0 && torch.node->value > 0) || rank > INT32_MAX) return std::nullopt;
  return EnvInt{static_cast<int>(rank), "rank (from NODE_RANK and LOCAL_RANK)"};
}

}  // namespace

std::string LaunchInfo::get_launcher_name() const {
  return std::array{"none", "torchrun", "srun", "mpirun", "variables", "caller"}.at(
      static_cast<size_t>(launcher));
}

LaunchInfo read_launch_info(const Options& options) {
  LaunchInfo launch;
  RankVariables& rank_variables = launch;
  if (options.rank) {
    launch.launcher = Launcher::kCaller;
    launch.rank = {*options.rank, "rank"};
    launch.size = {options.world_size.value(), "world_size"};
    if (options.local_rank) launch.local_rank = {*options.local_rank, "local_rank"};
    return launch;
  }

  const Launchers& launchers = launch.launchers = read_launchers();
  const RankVariables* outer = find_outer_variables(launchers);
  rank_variables = launchers.torch;
  if (outer != nullptr && !is_spawned_by(launchers, *outer)) {
    // A script may copy the launcher's values into torch's variables, which then take precedence.
    launch.launcher = launchers.mpi ? Launcher::kMpirun : Launcher::kSrun;
    set_if_unset(launch.rank, outer->rank);
    set_if_unset(launch.size, outer->size);
    set_if_unset(launch.local_rank, outer->local_rank);
    set_if_unset(launch.local_size, outer->local_size);
    if (outer->node) launch.node = outer->node;
    if (outer->nodes) launch.nodes = outer->nodes;
  } else if (launch.rank || launch.size) {
    launch.launcher = launchers.torchrun ? Launcher::kTorchrun : Launcher::kVariables;
    set_if_unset(launch.rank, derive_rank_from_node(launchers.torch, options));
  }
  if (options.local_rank) launch.local_rank = {*options.local_rank, "local_rank"};
  return launch;
}

std::string suggest_launch_command(const LaunchInfo& launch, std::optional<int> world_size,
                                   std::optional<int> nodes, std::optional<int> per_node) {
  // Slurm gives --ntasks precedence, so the suggested command must include it.
  if (per_node && !world_size && !nodes && launch.nodes &&
      launch.nodes->value <= kMaxRankCount / *per_node) {
    nodes = launch.nodes->value;
  }
  if (nodes && per_node) world_size = *nodes * *per_node;
  std::string flags;
  const auto append_flag = [&](const char* name, std::optional<int> value) {
    if (value) flags += fmt::format(" {}{}", name, *value);
  };
  if (launch.launcher == Launcher::kSrun ||
      (launch.launcher == Launcher::kNone && launch.launchers.slurm)) {
    append_flag("--nodes=", nodes);
    append_flag("--ntasks=", world_size);
    append_flag("--ntasks-per-node=", per_node);
    return "start it with srun" + flags;
  }
  if (launch.launcher == Launcher::kMpirun) {
    append_flag("-np ", world_size);
    append_flag("-N ", per_node);
    return "start it with mpirun" + flags +
           (nodes ? fmt::format(" on {}", pluralize(*nodes, "host")) : "");
  }
  if (launch.launcher == Launcher::kTorchrun || launch.launcher == Launcher::kNone) {
    if (world_size && per_node && !nodes && *world_size % *per_node == 0) {
      nodes = *world_size / *per_node;
    }
    const int node_count = nodes.value_or(launch.nodes ? launch.nodes->value : 1);
    if (world_size && !per_node && *world_size % node_count == 0) {
      per_node = *world_size / node_count;
    }
    append_flag("--nnodes=", nodes);
    append_flag("--nproc-per-node=", per_node);
    return flags.empty() ? "change torchrun's --nnodes and --nproc-per-node"
                         : "start it with torchrun" + flags;
  }
  append_flag("WORLD_SIZE=", world_size);
  append_flag("LOCAL_WORLD_SIZE=", per_node);
  return "start that many processes" + (flags.empty() ? "" : ", with" + flags);
}

}  // namespace ckpt::doctor
