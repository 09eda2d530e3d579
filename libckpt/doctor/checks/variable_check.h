#pragma once

#include <vector>

#include "doctor/launch_info.h"

namespace ckpt::doctor {

/// Checks the launchers' variables against each other and against `options`.
std::vector<Finding> validate_variables(const LaunchInfo& launch, const Options& options);

/// "srun, 16 ranks (SLURM_NNODES=2, SLURM_NTASKS=16)"
std::string format_launch_info(const LaunchInfo& launch);

}  // namespace ckpt::doctor
