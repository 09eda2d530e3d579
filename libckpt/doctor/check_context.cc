#include "doctor/check_context.h"

#include "base/host.h"
#include "base/strings.h"
#include "base/throw_error.h"
#include "doctor/checks/variable_check.h"
#include "doctor/format_text.h"
#include "doctor/rendezvous/file_limit.h"

namespace ckpt::doctor {
namespace {

// How long a rank with a fatal finding tries to report it to the other ranks.
constexpr Seconds kErrorReportTimeout{0.3};

void check_options(const Options& options) {
  const auto check_range = [](const char* name, std::optional<int> value, int min_value,
                              int max_value) {
    if (!value || (*value >= min_value && *value <= max_value)) return;
    throw_error(ErrorCode::kInvalid, "the {} is {}. Give a number from {} to {}.", name, *value,
                min_value, max_value);
  };
  check_range("world size", options.world_size, 1, kMaxRankCount);
  check_range("number of nodes", options.nodes, 1, options.world_size.value_or(kMaxRankCount));
  check_range("number of devices per node", options.devices_per_node, 1,
              kMaxRankCount / options.nodes.value_or(1));
  check_range("rank", options.rank, 0, kMaxRankCount);
  check_range("local rank", options.local_rank, 0, kMaxRankCount);
  check_range("port", options.port, 0, UINT16_MAX);
  if (options.rank && !options.world_size) {
    throw_error(ErrorCode::kInvalid, "a rank is given without a world size. Give both.");
  }
  if (options.world_size && options.nodes && options.devices_per_node &&
      *options.world_size != *options.nodes * *options.devices_per_node) {
    throw_error(
        ErrorCode::kInvalid, "the world size is {}, but {} of {} make {}. Correct one of them.",
        *options.world_size, pluralize(*options.nodes, "node"),
        pluralize(*options.devices_per_node, "device"), *options.nodes * *options.devices_per_node);
  }
  check_timeout(options.timeout);
  parse_device(options.device);
}

}  // namespace

CheckContext::CheckContext(const Options& options) : job{options, {}, {}} {
  check_options(options);
  report.host = escape_string(get_host_name());
  try {
    job.launch = read_launch_info(options);
    job.endpoint = find_endpoint(job.launch, options);
    report.findings = validate_variables(job.launch, options);
  } catch (const Error& error) {
    const std::string text = error.what();  // The last sentence of the message is the fix.
    const size_t fix_offset = text.rfind(". ");
    report.findings = {
        {"bad_variable", text.substr(0, fix_offset + 1), text.substr(fix_offset + 2)}};
  }
  report.launcher = job.launch.get_launcher_name();
  report.rank = job.launch.get_rank();
  report.world_size = job.launch.world_size();
  if (report.ok()) add_note("launcher", format_launch_info(job.launch));
}

void CheckContext::join_rendezvous(const std::string& check_list) {
  if (!report.ok()) return;
  const auto& [options, launch, endpoint] = job;
  if (endpoint.address.empty()) {
    return add_findings(
        {{"bad_address",
          fmt::format("MASTER_ADDR is not set, so the {} ranks have no rendezvous address.",
                      launch.world_size()),
          "Set MASTER_ADDR to the name of rank 0's host on every rank (with mpirun, pass "
          "-x MASTER_ADDR)."}});
  }

  const DeviceRequest request = parse_device(options.device);
  const std::optional<GpuList> gpu_list =
      request.kind == DeviceRequest::kCpu ? GpuList{}
                                          : list_gpus(start_ + options.timeout, options.interrupt);
  if (gpu_list) {
    visible_gpus = *gpu_list;
    selection = select_gpu(launch, request, visible_gpus);
    add_note("gpu", selection.text);
  } else {
    selection.findings = {{"bad_gpu",
                           fmt::format("The NVIDIA driver did not list its GPUs within {:g} s.",
                                       options.timeout.count()),
                           fmt::format("{} If it is only slow, raise the timeout.", kDriverHint)}};
  }
  if (selection.gpu.index >= 0) report.gpu = selection.gpu.index;

  std::vector<Finding> local_findings = selection.findings;
  if (const std::optional<Finding> file_limit_finding = check_file_limit(report.world_size)) {
    local_findings.push_back(*file_limit_finding);
  }
  const bool failed = std::ranges::any_of(local_findings, &Finding::fatal);
  const RankInfo member{.check_list = check_list,
                        .rank = report.rank,
                        .world_size = report.world_size,
                        .host = report.host,
                        .host_id = get_host_id(),
                        .node = launch.node ? launch.node->value : -1,
                        .local_size = launch.local_size ? launch.local_size->value : -1,
                        .gpu = selection.gpu,
                        .is_missing_gpu = request.kind == DeviceRequest::kAuto && gpu_list &&
                                          visible_gpus.gpus.empty(),
                        .nccl_host_id = get_env_string("NCCL_HOSTID"),
                        .allows_shared_gpu = get_env_string("NCCL_MULTI_RANK_GPU_ENABLE") == "1",
                        .findings = local_findings,
                        .exits_early = failed};
  // Half of the timeout is reserved for the rendezvous, however long the driver took to start.
  const Time deadline = failed ? now() + kErrorReportTimeout
                               : std::max(start_ + options.timeout, now() + options.timeout / 2);
  membership = rendezvous_.emplace(job).join(member, start_, deadline);
  if (failed || membership.summary.empty()) add_findings(local_findings);
  if (failed) return;
  add_findings(membership.findings);
  report.job_gpus = membership.gpu_summary;
  if (report.ok() && report.world_size > 1) add_note("roll call", membership.summary);
}

StepResult CheckContext::exchange(StepResults local_results, const ReduceFunction& reduce,
                                  Time deadline) {
  for (StepResult& result : local_results) {
    result.rank = report.rank;
    result.host = report.host;
  }
  return rendezvous_->exchange(local_results, reduce, deadline);
}

bool CheckContext::share_findings(StepResults local_results, Time deadline) {
  const auto merge = [](const StepResults& all) {
    return StepResult{.findings = merge_findings(all)};
  };
  const StepResult merged = exchange(std::move(local_results), merge, deadline);
  add_findings(merged.findings);
  return std::ranges::none_of(merged.findings, &Finding::fatal);
}

void CheckContext::add_findings(const std::vector<Finding>& findings) {
  report.findings.insert(report.findings.end(), findings.begin(), findings.end());
}

void CheckContext::add_note(std::string check, std::string text) {
  report.notes.push_back({std::move(check), std::move(text)});
}

}  // namespace ckpt::doctor
