// Validation of the set of processes that joined the rendezvous. Performs no I/O.
#pragma once

#include <vector>

#include "doctor/clock.h"
#include "doctor/launch_info.h"
#include "doctor/messages.h"
#include "doctor/rendezvous/endpoint.h"

namespace ckpt::doctor {

/// The job's configuration as this process sees it.
struct Job {
  const Options& options;
  LaunchInfo launch;
  RendezvousEndpoint endpoint;
};

/// Returns the ranks below the largest reported world size that no member has.
std::vector<int> find_missing_ranks(const std::vector<RankInfo>& members);

/// Returns likely reasons for missing ranks, as sentences inferred from the variables. May be
/// empty.
std::string get_missing_rank_hints(const Job& job);

/// Returns how long to keep listening after the last join, or nullopt to wait until the deadline.
std::optional<Seconds> get_grace_period(const Job& job, const std::vector<RankInfo>& members);

/// Checks ranks, layout and GPU assignment. `members` must not be empty.
RendezvousResult validate_membership(const Job& job, std::vector<RankInfo> members,
                                     Seconds elapsed);

}  // namespace ckpt::doctor
