#include <fmt/format.h>

#include <list>

#include "base/strings.h"
#include "doctor/checks/checks.h"
#include "doctor/checks/gpu_probe.h"
#include "doctor/format_text.h"

namespace ckpt::doctor {
namespace {

// Lists the GPUs of the results that are in `state`.
std::string format_gpus_in_state(const StepResults& results, int state) {
  std::vector<std::string> descriptions;
  for (const StepResult& result : results) {
    if (result.state != state) continue;
    descriptions.push_back(
        fmt::format("rank {} on {}, {}", result.rank, result.host, result.gpu.text()));
  }
  return join_truncated(descriptions, "; ");
}

// A failure takes precedence over a stall, because one rank's failure stalls the others.
StepResult reduce_step_results(const StepResults& results) {
  const auto find_first = [&](int state) {
    return std::ranges::find(results, state, &StepResult::state);
  };
  if (const auto skipped = find_first(StepResult::kSkipped); skipped != results.end()) {
    return {
        .state = StepResult::kSkipped,
        .text = fmt::format("for rank {} on {}: {}", skipped->rank, skipped->host, skipped->text)};
  }
  if (const auto failed = find_first(StepResult::kFailed); failed != results.end()) {
    return {.state = StepResult::kFailed,
            .text = fmt::format("failed on {}: {}",
                                format_gpus_in_state(results, StepResult::kFailed), failed->text)};
  }
  if (const auto stalled = find_first(StepResult::kStalled); stalled != results.end()) {
    return {.state = StepResult::kStalled,
            .text = fmt::format("stalled {} on {}.", stalled->text,
                                format_gpus_in_state(results, StepResult::kStalled))};
  }
  return results.front();
}

// `text` names the library if `state` is kDone, and otherwise is a predicate whose subject is NCCL.
struct AllReduceAttempt : StepResult {
  bool reached_peers = false;  // The attempt reached a step that uses peer-to-peer transfers.
};

AllReduceAttempt try_all_reduce(CheckContext& context, const std::vector<Gpu>& gpus,
                                NcclRank nccl_rank, Seconds timeout) {
  const Time deadline = now() + timeout;
  const Report& report = context.report;
  nccl_rank.size = report.world_size * static_cast<int>(gpus.size());
  std::list<CheckProcess> children;
  for (const Gpu& gpu : gpus) {
    nccl_rank.gpu = gpu;
    nccl_rank.rank = report.rank + static_cast<int>(children.size());
    children.emplace_back([&](const Subprocess::Channel& parent) { probe_nccl(nccl_rank, parent); },
                          context.job.options.interrupt);
  }
  const auto run_step = [&](const char* phase) {
    StepResults results;
    for (CheckProcess& child : children) {
      StepResult& result = results.emplace_back(child.receive_result(deadline));
      result.gpu = gpus[results.size() - 1];
      if (result.state == StepResult::kStalled) {
        result.text = fmt::format("for {:g} s {}", timeout.count(), phase);
      }
    }
    return context.exchange(results, reduce_step_results, deadline);
  };
  const StepResult loaded = run_step("while it was being loaded");
  if (loaded.state != StepResult::kDone) return {loaded, false};
  for (const CheckProcess& child : children) child.send(loaded.data);
  for (const char* phase :
       {"during initialization", "in its first all-reduce, after successful initialization,"}) {
    if (const StepResult result = run_step(phase); result.state != StepResult::kDone) {
      return {result, true};
    }
  }
  return {loaded, true};
}

}  // namespace

bool check_gpu_access(CheckContext& context, const std::vector<Gpu>& gpus) {
  const Time deadline = now() + context.get_timeout();
  std::list<CheckProcess> children;
  for (const Gpu& gpu : gpus) {
    children.emplace_back(
        [&](const Subprocess::Channel& parent) { parent.send(encode(probe_gpu(gpu))); },
        context.job.options.interrupt);
  }
  StepResult local_result;
  for (const Gpu& gpu : gpus) {
    const StepResult result = children.front().receive_result(deadline);
    children.pop_front();
    local_result.findings.insert(local_result.findings.end(), result.findings.begin(),
                                 result.findings.end());
    if (result.state != StepResult::kDone) {
      local_result.findings.push_back(
          {"bad_gpu",
           result.state == StepResult::kStalled
               ? fmt::format("{} did not open in {:g} s.", gpu.text(),
                             context.get_timeout().count())
               : fmt::format("{} did not open: {}", gpu.text(), result.text),
           kDriverHint});
    }
    if (result.numbers.size() != 2) continue;
    const std::string memory = fmt::format("{} free of {}", format_binary_size(result.numbers[0]),
                                           format_binary_size(result.numbers[1]));
    context.add_note("gpu", fmt::format("cuda:{} opens, with {}", gpu.index, memory));
    if (result.numbers[0] < result.numbers[1] / 2) {
      local_result.findings.push_back(
          {"busy_gpu", fmt::format("{} has only {}.", gpu.text(), memory),
           "Stop the processes that nvidia-smi lists on it, or use another GPU.", false});
    }
  }
  if (context.selection.unknown) {
    local_result.findings.push_back({"unknown_gpu",
                                     fmt::format("No GPU was tested: {}.", context.selection.text),
                                     "Set LOCAL_RANK in each process, or pass --device.", false});
  }
  return context.share_findings({local_result}, deadline);
}

void check_nccl(CheckContext& context, const std::vector<Gpu>& gpus,
                const std::optional<std::filesystem::path>& library) {
  const int64_t gpu_count = context.report.world_size * std::ssize(gpus);
  // The two attempts share the timeout.
  const Seconds timeout = context.get_timeout() / (gpu_count > 1 ? 2 : 1);
  const AllReduceAttempt first_attempt =
      try_all_reduce(context, gpus, {.gpu = {}, .library = library}, timeout);
  if (first_attempt.state == StepResult::kDone) {
    return context.add_note("nccl",
                            fmt::format("an all-reduce on {} returned the expected sum ({})",
                                        pluralize(gpu_count, "GPU"), first_attempt.text));
  }
  if (first_attempt.state == StepResult::kSkipped) {
    return context.add_findings(
        {{"no_nccl", fmt::format("NCCL could not be loaded {}.", first_attempt.text),
          "Pass the job's libnccl.so.2 as --nccl to test it.", library.has_value()}});
  }

  Finding finding{first_attempt.state == StepResult::kStalled ? "nccl_stalled" : "nccl_failed",
                  "NCCL " + first_attempt.text,
                  fmt::format("Run again with NCCL_DEBUG=INFO for NCCL's log. In a "
                              "container, pass --shm-size=8g and --ulimit memlock=-1. {}",
                              kNetworkHint)};
  // Retry only after a peer-to-peer step. A slow library load would be cached on the second
  // attempt, and disabling peer-to-peer would appear to be the fix.
  if (gpu_count > 1 && first_attempt.reached_peers) {
    const AllReduceAttempt second_attempt = try_all_reduce(
        context, gpus, {.gpu = {}, .peer_to_peer = false, .library = library}, timeout);
    if (second_attempt.state == StepResult::kDone) {
      finding = {"nccl_peer_to_peer", finding.cause + " With peer-to-peer off, it worked.",
                 kPeerToPeerHint};
    } else {
      finding.cause += " Turning peer-to-peer off did not help.";
    }
  }
  if (finding.code == "nccl_stalled") finding.fix += " If it is only slow, raise --timeout.";
  context.add_findings({finding});
}

}  // namespace ckpt::doctor
