// This process's rank, world size and node, read from the innermost launcher's variables.
#pragma once

#include <optional>
#include <string>

#include "ckpt/doctor/preflight.h"
#include "distributed/launch/launch.h"

namespace ckpt::doctor {

enum class Launcher { kNone, kTorchrun, kSrun, kMpirun, kVariables, kCaller };

struct LaunchInfo : RankVariables {
  Launcher launcher = Launcher::kNone;
  Launchers launchers{};

  [[nodiscard]] int get_rank() const { return rank ? rank->value : 0; }
  [[nodiscard]] int world_size() const { return size ? size->value : 1; }
  [[nodiscard]] bool in_slurm(Slurm::Role role) const {
    return launchers.slurm && launchers.slurm->role == role;
  }
  [[nodiscard]] std::string get_launcher_name() const;
};

/// Throws kInvalid for a malformed variable.
LaunchInfo read_launch_info(const Options& options);

/// Returns the flags with which this launcher starts the given layout. Each count is optional.
std::string suggest_launch_command(const LaunchInfo& launch, std::optional<int> world_size,
                                   std::optional<int> nodes, std::optional<int> per_node);

}  // namespace ckpt::doctor
