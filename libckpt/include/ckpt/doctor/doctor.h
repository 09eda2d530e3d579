// All checks of `ckpt doctor`, which runs instead of the training job.
#pragma once

#include <filesystem>
#include <optional>

#include "ckpt/doctor/preflight.h"

namespace ckpt::doctor {

struct Extras {
  /// A directory that all ranks must share. The check writes temporary files there.
  std::optional<std::filesystem::path> directory{};

  /// NCCL's shared library. Defaults to the one that PyTorch in this environment would load.
  std::optional<std::filesystem::path> nccl{};
};

/// Runs check_launch(). Then, allowing `timeout` for each step, checks /dev/shm and the memlock
/// limit, opens each rank's GPU, runs an NCCL all-reduce, and tests `extras.directory`. A process
/// without a launcher checks all visible GPUs. The checks run in forked children, so this throws
/// kInvalid if there are GPUs to check and this process has already initialized CUDA.
Report examine(const Options& options, const Extras& extras = {});

}  // namespace ckpt::doctor
