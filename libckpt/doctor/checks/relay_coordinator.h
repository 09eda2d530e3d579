// Runs libckpt's collective operations in the child processes of a check. Their parents relay the
// messages over the rendezvous, in rounds in which all ranks of the job take part.
#pragma once

#include <memory>
#include <vector>

#include "base/subprocess.h"
#include "ckpt/distributed/coordinator.h"
#include "doctor/messages.h"

namespace ckpt::doctor {

/// Returns the ranks that share a coordinator with `rank`, in increasing order. A large job is
/// divided into interleaved groups, so that their messages fit in kMaxRequestBytes.
std::vector<int> list_group_ranks(int rank, int world_size);

/// For the child process of `rank`. In each round, it sends one StepResult to `parent`, and waits
/// for the `data` that route_messages() addressed to `rank`. It has no timeout, and does not report
/// failures to other ranks: the parents do both.
std::unique_ptr<Coordinator> create_relay_coordinator(const Subprocess::Channel& parent, int rank,
                                                      int world_size);

/// Whether `result`, from a child or from route_messages(), is a round of an unfinished operation.
bool is_relay_round(const StepResult& result);

/// The ReduceFunction of a round. Merges the findings.
StepResult route_messages(const StepResults& results);

}  // namespace ckpt::doctor
