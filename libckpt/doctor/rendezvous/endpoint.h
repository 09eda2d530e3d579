// The address and ports of a job's rendezvous.
#pragma once

#include <string>
#include <vector>

#include "doctor/launch_info.h"

namespace ckpt::doctor {

struct RendezvousEndpoint {
  std::string address{};       ///< Empty if no option or variable gives it.
  std::string display_name{};  ///< For messages: `MASTER_ADDR="gpu07"`.
  std::optional<int> job_port{};
  /// Whether the job expects rank 0, rather than a launcher's agent, to listen at `address`.
  bool must_be_rank_zero_host = false;
  bool is_single_node = false;
  std::string job_id{};      ///< Distinguishes this job's rendezvous from other jobs'.
  std::vector<int> ports{};  ///< The server binds the first free port.
};

/// Throws kInvalid for a malformed variable.
RendezvousEndpoint find_endpoint(const LaunchInfo& launch, const Options& options);

}  // namespace ckpt::doctor
