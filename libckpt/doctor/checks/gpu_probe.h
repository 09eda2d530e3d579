// GPU tests that run in a child process. They rely on process exit to free their resources.
#pragma once

#include <filesystem>
#include <optional>

#include "doctor/checks/check_process.h"

namespace ckpt::doctor {

/// Opens `gpu` and copies a buffer to it and back. Returns the free and total bytes in `numbers`.
StepResult probe_gpu(const Gpu& gpu);

struct NcclRank {
  Gpu gpu;
  int rank = 0;
  int size = 1;
  bool peer_to_peer = true;
  std::optional<std::filesystem::path> library{};
};

/// Sends a StepResult after each of three steps: loading NCCL, joining the communicator, and an
/// all-reduce. The first result is kSkipped if NCCL is absent; otherwise `text` names the library
/// and, on rank 0, `data` is the communicator ID. The second step waits for `parent` to send that
/// ID.
void probe_nccl(const NcclRank& nccl_rank, const Subprocess::Channel& parent);

}  // namespace ckpt::doctor
