#include "doctor/rendezvous/membership.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "base/strings.h"
#include "doctor/launch_info.h"

#include "doctor/format_text.h"

namespace ckpt::doctor {
namespace {

using Members = std::vector<RankInfo>;
using Findings = std::vector<Finding>;

auto group_by(const Members& members, const auto& key) {
  std::map<std::decay_t<decltype(std::invoke(key, members[0]))>, Members> groups;
  for (const RankInfo& member : members) groups[std::invoke(key, member)].push_back(member);
  return groups;
}

// Groups by the launcher's node index if there is one, because nodes may share a host name.
auto group_by_node(const Members& members) {
  return group_by(members, [](const RankInfo& member) {
    return std::pair{member.node, member.node < 0 ? member.host : ""};
  });
}

void check_agreement(const Members& members, Findings& findings) {
  std::vector<std::string> descriptions;
  for (const auto& [size, group] : group_by(members, &RankInfo::world_size)) {
    descriptions.push_back(fmt::format("{} ({})", size, format_ranks_by_host(group)));
  }
  if (descriptions.size() > 1) {
    findings.push_back(
        {"world_size",
         fmt::format("The ranks disagree on the world size: {}.", join_truncated(descriptions)),
         "Give every process the same WORLD_SIZE, and every torchrun the same "
         "--nnodes."});
  }
  descriptions.clear();
  for (const auto& [check_list, group] : group_by(members, &RankInfo::check_list)) {
    descriptions.push_back(fmt::format("{} ({})", check_list, format_ranks_by_host(group)));
  }
  if (descriptions.size() > 1) {
    findings.push_back(
        {"other_checks",
         fmt::format("The ranks run different checks: {}.", join_truncated(descriptions)),
         "Start the same command on every node."});
  }
}

bool check_duplicates(const Members& members, Findings& findings) {
  std::vector<int> ranks;
  std::vector<std::string> descriptions;
  for (const auto& [rank, group] : group_by(members, &RankInfo::rank)) {
    if (group.size() == 1) continue;
    std::vector<std::string> hosts;
    for (const RankInfo& member : group) hosts.push_back(member.host);
    ranks.push_back(rank);
    descriptions.push_back(fmt::format("{} processes are rank {} (on {})", group.size(), rank,
                                       join_truncated(hosts, ", ", 4)));
  }
  if (ranks.empty()) return false;
  findings.push_back(
      {"duplicate_ranks",
       fmt::format("Duplicated: {}. {}.", format_rank_list(ranks),
                   join_truncated(descriptions, "; ")),
       "Give each node its own NODE_RANK (torchrun's --node-rank), and set RANK in each task, not "
       "once in the batch script. If these are two jobs, give each its own MASTER_PORT."});
  return true;
}

// Returns "b (1 of 4 processes)" for each node from which too few processes joined.
std::vector<std::string> list_incomplete_nodes(const Job& job, const Members& members) {
  std::vector<std::string> descriptions;
  const auto add = [&](const std::string& host, int64_t joined_count, int expected) {
    if (joined_count >= expected) return;
    descriptions.push_back(
        fmt::format("{} ({} of {})", host, joined_count, pluralize(expected, "process")));
  };
  auto nodes = group_by_node(members);
  const std::optional<Slurm>& slurm = job.launch.launchers.slurm;
  if (job.launch.launcher == Launcher::kSrun && slurm->hosts.size() == slurm->step_layout.size()) {
    for (int node = 0; node < std::ssize(slurm->hosts); ++node) {
      add(escape_string(slurm->hosts[node]), std::ssize(nodes[{node, ""}]),
          slurm->step_layout[node]);
    }
  } else {
    for (const auto& [node, group] : nodes) {
      add(group[0].host, std::ssize(group), group[0].local_size);
    }
  }
  return descriptions;
}

std::string get_missing_rank_fix(const Job& job) {
  const std::string hint = get_missing_rank_hints(job);
  return hint + (hint.empty() ? "" : " ") +
         "Look for an earlier error from the missing ranks, and check that WORLD_SIZE is the "
         "number of processes started and that all have the same MASTER_ADDR and MASTER_PORT. If "
         "they are only slow to start, raise the timeout.";
}

void check_missing_ranks(const Job& job, const Members& members, Seconds elapsed,
                         bool has_duplicates, Findings& findings) {
  const std::vector<int> missing = find_missing_ranks(members);
  if (missing.empty()) return;
  std::string cause = fmt::format("Missing: {} of a world size of {}, after {:.1f} s. Present: {}.",
                                  format_rank_list(missing),
                                  std::ranges::max(members, {}, &RankInfo::world_size).world_size,
                                  elapsed.count(), format_ranks_by_host(members));
  if (const auto nodes = list_incomplete_nodes(job, members); !nodes.empty()) {
    cause += fmt::format(" Too few joined from {}.", join_truncated(nodes));
  }
  findings.push_back({"missing_ranks", cause,
                      has_duplicates ? "Start one process for each rank below WORLD_SIZE."
                                     : get_missing_rank_fix(job)});
}

// Checks the layout for launchers whose variables do not describe it.
void check_layout(const Job& job, const Members& members, Findings& findings) {
  const Options& options = job.options;
  const auto nodes = group_by_node(members);
  const auto add = [&](const char* code, const std::string& cause) {
    findings.push_back(
        {code, cause,
         fmt::format("Change what the job expects, or {}.",
                     suggest_launch_command(job.launch, options.world_size, options.nodes,
                                            options.devices_per_node))});
  };
  if (options.nodes && *options.nodes != std::ssize(nodes)) {
    return add("nodes", fmt::format("The job expects {}, but its ranks are on {}: {}.",
                                    pluralize(*options.nodes, "node"), nodes.size(),
                                    format_ranks_by_host(members)));
  }
  for (const auto& [node, group] : nodes) {
    if (!options.devices_per_node || *options.devices_per_node == std::ssize(group)) continue;
    return add("devices_per_node",
               fmt::format("The job expects {} on each node, but one has {}: {}.",
                           pluralize(*options.devices_per_node, "device"),
                           pluralize(std::ssize(group), "process"), format_ranks_by_host(group)));
  }
}

void check_gpu_assignment(const Members& members, RendezvousResult& membership) {
  Members with_gpu;
  Members without_gpu;
  std::vector<std::string> descriptions;
  for (const RankInfo& member : members) {
    if (member.is_missing_gpu) without_gpu.push_back(member);
    if (member.gpu.index < 0) continue;
    with_gpu.push_back(member);
    descriptions.push_back(
        fmt::format("rank {} on {}, {}", member.rank, member.host, member.gpu.text()));
  }
  membership.uses_gpu = !with_gpu.empty();
  if (with_gpu.size() == members.size())
    membership.gpu_summary = join_truncated(descriptions, "; ");
  if (!with_gpu.empty() && !without_gpu.empty()) {
    membership.findings.push_back(
        {"no_gpu",
         fmt::format("No GPU is visible to {}, though {} of the {} ranks have one.",
                     format_ranks_by_host(without_gpu), with_gpu.size(), members.size()),
         "Check nvidia-smi and CUDA_VISIBLE_DEVICES there, and ask for a GPU for every task. If "
         "those ranks are meant to use none, give them the device \"cpu\"."});
  }
  descriptions.clear();
  // Virtual machines cloned from one image can repeat a GPU UUID. NCCL treats ranks with different
  // NCCL_HOSTID values as different hosts, and so lets them share a GPU.
  const auto get_gpu_key = [](const RankInfo& member) {
    return std::pair{std::pair{member.host_id, member.nccl_host_id}, member.gpu.uuid};
  };
  for (const auto& [gpu, group] : group_by(with_gpu, get_gpu_key)) {
    if (group.front().rank == group.back().rank ||
        std::ranges::all_of(group, &RankInfo::allows_shared_gpu)) {
      continue;
    }
    descriptions.push_back(fmt::format("{} have {} (PCI {})", format_ranks_by_host(group),
                                       gpu.second, group[0].gpu.pci_bus_id));
  }
  if (descriptions.empty()) return;
  membership.findings.push_back(
      {"shared_gpu",
       fmt::format("Ranks share a GPU, which NCCL rejects: {}.",
                   join_truncated(descriptions, "; ")),
       "Start no more ranks on a node than it has GPUs, and give each its own LOCAL_RANK or "
       "CUDA_VISIBLE_DEVICES (in Slurm, --gpus-per-task=1). To share a GPU on purpose, set "
       "NCCL_MULTI_RANK_GPU_ENABLE=1 "
       "(NCCL 2.30 or later) on every rank. If the job does not use NCCL, check "
       "it with the device \"cpu\"."});
}

}  // namespace

std::vector<int> find_missing_ranks(const Members& members) {
  std::vector<bool> present;
  for (const RankInfo& member : members) {
    present.resize(std::max<size_t>(present.size(), member.world_size));
    present[member.rank] = true;
  }
  std::vector<int> missing;
  for (int rank = 0; rank < std::ssize(present); ++rank) {
    if (!present[rank]) missing.push_back(rank);
  }
  return missing;
}

std::string get_missing_rank_hints(const Job& job) {
  const auto& [options, launch, endpoint] = job;
  std::vector<std::string> hints;
  const RankVariables* outer = find_outer_variables(launch.launchers);
  if (launch.launcher == Launcher::kVariables && launch.in_slurm(Slurm::Role::kBatchScript)) {
    hints.emplace_back("This batch script runs without srun: put srun in front of the command.");
  } else if (launch.launcher == Launcher::kVariables && outer != nullptr && outer->size) {
    hints.push_back(fmt::format("The launcher started only {} ({}): make WORLD_SIZE match.",
                                pluralize(outer->size->value, "task"), outer->size->to_string()));
  }
  if (!endpoint.is_single_node &&
      (endpoint.address == "localhost" || endpoint.address.starts_with("127."))) {
    hints.push_back(fmt::format(
        "If the job has other nodes, they cannot reach {}: use the name of rank 0's node.",
        endpoint.display_name));
  }
  return join_truncated(hints, " ");
}

std::optional<Seconds> get_grace_period(const Job& job, const Members& members) {
  if (members.empty()) return std::nullopt;
  const auto [smallest, largest] = std::ranges::minmax_element(members, {}, &RankInfo::world_size);
  if (std::ssize(members) < smallest->world_size) return std::nullopt;
  // Enough processes joined and the ranks are inconsistent, so waiting cannot make the launch
  // valid.
  if (smallest->world_size != largest->world_size || std::ssize(members) > largest->world_size ||
      !find_missing_ranks(members).empty()) {
    return Seconds(0.5);
  }
  // With manually assigned ranks, a duplicate may be about to connect.
  const Launchers& launchers = job.launch.launchers;
  return Seconds(launchers.torch.rank && !launchers.torchrun ? 0.15 : 0);
}

RendezvousResult validate_membership(const Job& job, Members members, Seconds elapsed) {
  std::ranges::stable_sort(members, {}, &RankInfo::rank);
  RendezvousResult membership{.timeout = job.options.timeout.count()};
  Findings& findings = membership.findings;
  check_agreement(members, findings);
  const bool has_duplicates = check_duplicates(members, findings);
  check_missing_ranks(job, members, elapsed, has_duplicates, findings);
  if (findings.empty()) check_layout(job, members, findings);
  StepResults local;
  std::set<std::string> hosts;
  for (const RankInfo& member : members) {
    local.push_back({.findings = member.findings, .rank = member.rank, .host = member.host});
    hosts.insert(member.host);
  }
  findings.append_range(merge_findings(local));
  check_gpu_assignment(members, membership);
  membership.host_count = static_cast<int>(hosts.size());
  membership.summary = fmt::format("{} joined: {}", pluralize(std::ssize(members), "process"),
                                   format_ranks_by_host(members));
  return membership;
}

}  // namespace ckpt::doctor
