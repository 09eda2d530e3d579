// The rank of this process, according to the environment variables of its launchers.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/environment.h"

namespace ckpt {

/// The rank variables of one launcher. Any of them may be absent.
struct RankVariables {
  OptionalEnvInt rank{};
  OptionalEnvInt size{};
  OptionalEnvInt local_rank{};
  OptionalEnvInt local_size{};
  OptionalEnvInt node{};
  OptionalEnvInt nodes{};
};

struct Slurm {
  enum class Role {
    kTask,         ///< Started by srun.
    kBatchScript,  ///< Runs once, however many tasks the job has.
    kInteractive,  ///< Started from a shell in an allocation.
  };

  Role role = Role::kTask;
  RankVariables variables{};            ///< The step's for a task, else the allocation's.
  OptionalEnvInt max_tasks_per_node{};  ///< --ntasks-per-node; with --ntasks, only a limit.
  std::vector<int> step_layout{};       ///< The task count of each node of the step.
  bool is_task_itself = false;          ///< False in a child process of the task.
  bool binds_gpus = false;              ///< Each task sees only its own GPUs.
  bool job_is_larger = false;           ///< The step leaves some of the job's CPUs unused.
  bool has_gpus = false;
  std::vector<std::string> hosts{};  ///< Of the step.
  std::string step_id{};
};

/// All launchers whose variables are set. They may be nested: torchrun can run inside srun.
struct Launchers {
  RankVariables torch{};  ///< RANK, WORLD_SIZE and the like, from torchrun or set by hand.
  bool torchrun = false;
  std::optional<RankVariables> mpi{};
  std::string mpi_job{};
  std::optional<Slurm> slurm{};
};

/// Throws kInvalid for a variable that is malformed.
Launchers read_launchers();

/// Returns true if RANK and WORLD_SIZE refer to processes that the processes of `outer` spawned.
bool is_spawned_by(const Launchers& launchers, const RankVariables& outer);

/// Returns the variables of srun or mpirun if one of them started this process or its parent, or
/// null.
const RankVariables* find_outer_variables(const Launchers& launchers);

/// Returns the local rank from torchrun, Open MPI or Slurm. An inner launcher takes precedence.
std::optional<int> get_launcher_local_rank();

/// Returns how many of the job's `rank_count` ranks run on this host, according to the launcher.
/// Without a launcher, returns an upper estimate.
int get_local_rank_count(int rank_count);

}  // namespace ckpt
