#include "distributed/launch/launch.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <fstream>
#include <numeric>
#include <sstream>
#include <string_view>

#include "base/strings.h"
#include "base/throw_error.h"
#include "distributed/launch/host_list.h"

namespace ckpt {
namespace {

constexpr size_t kMaxNodeCount = 1 << 20;

// Removes `prefix` from the front of `text`, if it is there.
bool consume_prefix(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

// Removes an integer from the front of `text` and returns it, or a negative number if there is
// none.
int consume_integer(std::string_view& text) {
  int number = -1;
  text.remove_prefix(std::from_chars(text.begin(), text.end(), number).ptr - text.begin());
  return number;
}

OptionalEnvInt get_first_env_int(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (OptionalEnvInt setting = get_env_int(name)) return setting;
  }
  return std::nullopt;
}

bool is_any_env_set(std::initializer_list<const char*> names) {
  return std::ranges::any_of(names, [](const char* name) { return !get_env_string(name).empty(); });
}

// Parses the variable `name`: "2(x3),1" gives 2, 2, 2, 1.
std::vector<int> read_per_node_counts(const char* name) {
  const std::string value = get_env_string(name);
  std::vector<int> layout;
  for (std::string_view text = value; !text.empty();) {
    const int tasks = consume_integer(text);
    int repeats = 1;
    if (consume_prefix(text, "(x")) {
      repeats = consume_integer(text);
      if (!consume_prefix(text, ")")) repeats = -1;
    }
    if (tasks < 0 || repeats < 1 || layout.size() + repeats > kMaxNodeCount ||
        !(text.empty() || consume_prefix(text, ","))) {
      throw_error(ErrorCode::kInvalid,
                  "{} is {}, not a list such as \"2(x3),1\". Leave it to srun.", name,
                  quote_string(value));
    }
    layout.insert(layout.end(), repeats, tasks);
  }
  return layout;
}

// A notebook kernel detaches from the terminal of its shell, so the terminal of `task` also counts.
bool has_terminal(int task) {
  std::string status;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", task)), status);
  std::istringstream fields(status.substr(status.rfind(')') + 1));
  std::string skipped;  // The state, the parent, the group and the session.
  int device = 0;
  if (fields >> skipped >> skipped >> skipped >> skipped >> device && device != 0) return true;
  const int terminal = ::open("/dev/tty", O_RDONLY | O_CLOEXEC);
  return terminal >= 0 && close(terminal) == 0;
}

Slurm::Role get_slurm_role(const OptionalEnvInt& rank) {
  using enum Slurm::Role;
  if (rank && rank->value > 0) return kTask;
  // The shell that salloc starts on a node is a step with this reserved number.
  if (get_env_string("SLURM_STEP_ID") == "4294967290") return kInteractive;
  if (is_any_env_set({"SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID"})) {
    // Steps started from the shell of `srun --pty` inherit its variable, but not its terminal.
    const OptionalEnvInt task = get_env_int("SLURM_TASK_PID");
    const bool is_interactive = !task || (task->value != getpid() && has_terminal(task->value));
    return is_any_env_set({"SLURM_PTY_PORT"}) && is_interactive ? kInteractive : kTask;
  }
  const std::string name = get_env_string("SLURM_JOB_NAME");
  return !rank || name == "interactive" || name == "bash" ? kInteractive : kBatchScript;
}

std::optional<Slurm> read_slurm() {
  if (!is_any_env_set({"SLURM_JOB_ID", "SLURM_NTASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"})) {
    return std::nullopt;
  }
  Slurm slurm;
  RankVariables& variables = slurm.variables;
  variables.rank = get_env_int("SLURM_PROCID");
  variables.size = get_env_int("SLURM_NTASKS");
  variables.nodes = get_first_env_int({"SLURM_NNODES", "SLURM_JOB_NUM_NODES"});
  slurm.role = get_slurm_role(variables.rank);
  // Slurm may write this one as a list too.
  if (const std::vector<int> limits = read_per_node_counts("SLURM_NTASKS_PER_NODE");
      !limits.empty()) {
    slurm.max_tasks_per_node = {std::ranges::max(limits), "SLURM_NTASKS_PER_NODE"};
  }
  slurm.has_gpus = is_any_env_set({"SLURM_STEP_GPUS", "SLURM_JOB_GPUS"});
  if (slurm.role != Slurm::Role::kTask) return slurm;

  // The step's counts override the allocation's. If they are equal, messages name the allocation's
  // variables, which users know better.
  const auto prefer_step_value = [](OptionalEnvInt& setting, const char* name) {
    const OptionalEnvInt step = get_env_int(name);
    if (step && (!setting || setting->value != step->value)) setting = step;
  };
  prefer_step_value(variables.size, "SLURM_STEP_NUM_TASKS");
  prefer_step_value(variables.nodes, "SLURM_STEP_NUM_NODES");
  variables.local_rank = get_env_int("SLURM_LOCALID");
  variables.node = get_env_int("SLURM_NODEID");
  slurm.step_layout = read_per_node_counts("SLURM_STEP_TASKS_PER_NODE");
  if (variables.node && variables.node->value < std::ssize(slurm.step_layout)) {
    variables.local_size = {slurm.step_layout[variables.node->value], "SLURM_STEP_TASKS_PER_NODE"};
  } else if (variables.nodes && variables.nodes->value == 1) {
    variables.local_size = variables.size;
  }
  const OptionalEnvInt task = get_env_int("SLURM_TASK_PID");
  slurm.is_task_itself = task && task->value == getpid();
  // Compares the task's GPUs with all GPUs of the step on this node.
  const std::string task_gpus = get_env_string("SLURM_STEP_GPUS");
  const OptionalEnvInt on_node = get_env_int("SLURM_GPUS_ON_NODE");
  slurm.binds_gpus = task_gpus.empty() || !on_node
                         ? is_any_env_set({"SLURM_GPUS_PER_TASK"})
                         : std::ranges::count(task_gpus, ',') + 1 < on_node->value;
  if (const std::vector<int> cpus = read_per_node_counts("SLURM_JOB_CPUS_PER_NODE");
      !cpus.empty()) {
    const OptionalEnvInt cpus_per_task = get_env_int("SLURM_CPUS_PER_TASK");
    const int64_t used = int64_t{variables.size ? variables.size->value : 1} *
                         (cpus_per_task ? cpus_per_task->value : 1);
    slurm.job_is_larger = std::accumulate(cpus.begin(), cpus.end(), int64_t{0}) > used;
  }
  for (const char* name : {"SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"}) {
    if (slurm.hosts.empty()) slurm.hosts = expand_host_list(get_env_string(name));
  }
  slurm.step_id = get_env_string("SLURM_JOB_ID") + "." + get_env_string("SLURM_STEP_ID");
  return slurm;
}

std::optional<RankVariables> read_mpi() {
  if (is_any_env_set(
          {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"})) {
    return RankVariables{.rank = get_env_int("OMPI_COMM_WORLD_RANK"),
                         .size = get_env_int("OMPI_COMM_WORLD_SIZE"),
                         .local_rank = get_env_int("OMPI_COMM_WORLD_LOCAL_RANK"),
                         .local_size = get_env_int("OMPI_COMM_WORLD_LOCAL_SIZE")};
  }
  if (is_any_env_set(
          {"MPI_LOCALRANKID"})) {  // MPICH's launcher. srun may set the PMI variables too.
    return RankVariables{.rank = get_env_int("PMI_RANK"),
                         .size = get_env_int("PMI_SIZE"),
                         .local_rank = get_env_int("MPI_LOCALRANKID"),
                         .local_size = get_env_int("MPI_LOCALNRANKS")};
  }
  return std::nullopt;
}

}  // namespace

Launchers read_launchers() {
  // Scripts and libraries write LOCAL_RANK=-1 to mean that there is none.
  const bool no_local_rank = get_env_string("LOCAL_RANK") == "-1";
  return {.torch = {.rank = get_env_int("RANK"),
                    .size = get_env_int("WORLD_SIZE"),
                    .local_rank = no_local_rank ? std::nullopt : get_env_int("LOCAL_RANK"),
                    .local_size = get_env_int("LOCAL_WORLD_SIZE"),
                    .node = get_first_env_int({"GROUP_RANK", "NODE_RANK"}),
                    .nodes = get_env_int("GROUP_WORLD_SIZE")},
          .torchrun = is_any_env_set({"TORCHELASTIC_RUN_ID"}),
          .mpi = read_mpi(),
          .mpi_job = get_env_string("PMIX_NAMESPACE"),
          .slurm = read_slurm()};
}

const RankVariables* find_outer_variables(const Launchers& launchers) {
  if (launchers.mpi) return &*launchers.mpi;
  return launchers.slurm && launchers.slurm->role == Slurm::Role::kTask
             ? &launchers.slurm->variables
             : nullptr;
}

bool is_spawned_by(const Launchers& launchers, const RankVariables& outer) {
  const RankVariables& inner = launchers.torch;
  if (launchers.torchrun) return true;
  if (!inner.size || !outer.size || inner.size->value <= outer.size->value) return false;
  if (!inner.rank) return inner.local_rank && inner.node;
  if (!outer.rank || inner.rank->value != outer.rank->value) return true;
  // Rank 0 has the same number in both cases. Jobs that spawn ranks have one task per node.
  return inner.rank->value == 0 && (!outer.local_size || outer.local_size->value == 1) &&
         !(launchers.slurm && launchers.slurm->is_task_itself);
}

std::optional<int> get_launcher_local_rank() {
  const Launchers launchers = read_launchers();
  if (launchers.torch.local_rank) return launchers.torch.local_rank->value;
  // All processes that one task spawned inherit that task's local rank.
  const RankVariables* outer = find_outer_variables(launchers);
  if (outer == nullptr || !outer->local_rank || is_spawned_by(launchers, *outer))
    return std::nullopt;
  return outer->local_rank->value;
}

int get_local_rank_count(int rank_count) {
  constexpr int kMaxRanksPerHost = 16;
  try {
    const Launchers launchers = read_launchers();
    for (const RankVariables& variables : {launchers.torch, launchers.mpi.value_or(RankVariables{}),
                                           launchers.slurm.value_or(Slurm{}).variables}) {
      // A launcher with fewer tasks than there are ranks did not start them itself.
      if (variables.local_size && variables.size && variables.size->value >= rank_count) {
        return std::max(variables.local_size->value, 1);
      }
    }
  } catch (const Error&) {  // The preflight check reports malformed variables.
  }
  return std::min(rank_count, kMaxRanksPerHost);
}

}  // namespace ckpt
