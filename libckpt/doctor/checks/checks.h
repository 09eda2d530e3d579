// The checks that follow a successful rendezvous. Each is collective: all ranks run them in order.
#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "doctor/check_context.h"

namespace ckpt::doctor {

/// Checks /dev/shm, the memlock limit and the job's port.
void check_host(CheckContext& context);

/// Opens this rank's `gpus`. Returns true if that succeeded on all ranks.
bool check_gpu_access(CheckContext& context, const std::vector<Gpu>& gpus);

/// Runs an all-reduce on the `gpus` of all ranks. In a job of several ranks, each has exactly one.
void check_nccl(CheckContext& context, const std::vector<Gpu>& gpus,
                const std::optional<std::filesystem::path>& library);

void check_directory(CheckContext& context, const std::filesystem::path& directory);

}  // namespace ckpt::doctor
