// `ckpt doctor`.
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "base/environment.h"
#include "base/strings.h"
#include "ckpt/doctor/doctor.h"
#include "commands.h"
#include "output.h"

namespace ckpt::cli {
namespace {

// A write is atomic up to 4096 bytes on a pipe and 1024 under srun. A longer line can be
// interleaved with another rank's output.
size_t get_max_line_bytes(const doctor::Report& report) {
  struct stat output{};
  if (report.world_size == 1 || (fstat(STDOUT_FILENO, &output) == 0 && S_ISREG(output.st_mode))) {
    return SIZE_MAX;
  }
  const std::string task_count = get_env_string("SLURM_STEP_NUM_TASKS");
  return !get_env_string("SLURM_TASK_PID").empty() && !task_count.empty() && task_count != "1"
             ? 1024
             : 4096;
}

std::string serialize_report(const doctor::Report& report, bool shortened) {
  Json findings = Json::array();
  for (const doctor::Finding& finding : report.findings) {
    findings.push_back({{"code", finding.code},
                        {"severity", finding.fatal ? "error" : "warning"},
                        {"cause", finding.cause},
                        {"fix", finding.fix}});
  }
  Json checks = Json::array();
  for (const doctor::Note& note : report.notes) {
    checks.push_back({{"check", note.check}, {"text", note.text}});
  }
  const Json json{
      {"ok", report.ok()},   {"rank", report.rank},         {"world_size", report.world_size},
      {"host", report.host}, {"launcher", report.launcher}, {"findings", findings},
      {"checks", checks},    {"shortened", shortened}};
  return json.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
}

// Shortens `report` by one increment, dropping the first error last. Returns false if nothing more
// can be removed.
bool shorten_report(doctor::Report& report) {
  constexpr size_t kMinTextLength = 160;
  if (!report.notes.empty()) {
    report.notes.erase(report.notes.begin());
    return true;
  }
  std::string* longest = nullptr;
  for (doctor::Finding& finding : report.findings) {
    for (std::string* text : {&finding.cause, &finding.fix}) {
      if (text->size() > (longest != nullptr ? longest->size() : kMinTextLength)) longest = text;
    }
  }
  if (longest != nullptr) {
    // Elide the middle, which holds the lists of ranks and GPUs.
    const size_t kept_length = longest->size() * 9 / 20;
    longest->replace(kept_length, longest->size() - 2 * kept_length, " ... ");
    return true;
  }
  if (report.findings.size() < 2) return false;
  std::stable_partition(report.findings.begin(), report.findings.end(),
                        [](const doctor::Finding& finding) { return finding.fatal; });
  report.findings.pop_back();
  return true;
}

// Returns one line, short enough to be written atomically to a stream that other ranks share.
std::string format_report_json(doctor::Report report) {
  const size_t max_bytes = get_max_line_bytes(report);
  std::string line = serialize_report(report, false);
  while (line.size() > max_bytes && shorten_report(report)) line = serialize_report(report, true);
  return line;
}

// Only rank 0 prints notes and warnings. Every rank prints its errors.
std::string format_report_text(const doctor::Report& report) {
  std::string text;
  if (report.rank == 0) {
    for (const auto& [check, note_text] : report.notes) {
      text += fmt::format("{:11}{}\n", check, note_text);
    }
  }
  int error_count = 0;
  for (const doctor::Finding& finding : report.findings) {
    error_count += finding.fatal ? 1 : 0;
    if (!finding.fatal && report.rank != 0) continue;
    text += fmt::format("{:11}{}\n{:11}{}\n", finding.fatal ? "ERROR" : "WARNING", finding.cause,
                        "  fix", finding.fix);
  }
  const int64_t warning_count = std::ssize(report.findings) - error_count;
  return text + fmt::format("rank {} of {} on {}: {}{}\n", report.rank, report.world_size,
                            report.host,
                            error_count == 0 ? "OK" : "FAILED, " + pluralize(error_count, "error"),
                            warning_count == 0 ? "" : ", " + pluralize(warning_count, "warning"));
}

struct DoctorArguments {
  doctor::Options options{.timeout = {}};
  std::optional<double> timeout;
  std::optional<std::string> directory;
  std::optional<std::string> nccl;
};

int run_doctor(DoctorArguments arguments, bool json) {
  doctor::Options& options = arguments.options;
  options.timeout = arguments.timeout ? std::chrono::duration<double>(*arguments.timeout)
                                      : doctor::get_default_timeout();
  options.log = [](const std::string& line) { fmt::print(stderr, "ckpt: {}\n", line); };
  const doctor::Report report =
      doctor::examine(options, {.directory = arguments.directory, .nccl = arguments.nccl});
  // An unbuffered stream issues a single write(), which another rank's output cannot split.
  std::setvbuf(stdout, nullptr, _IONBF, 0);
  fmt::print("{}", json ? format_report_json(report) : format_report_text(report));
  return report.ok() ? kExitSuccess : kExitCheckFailed;
}

}  // namespace

std::function<int()> add_doctor_command(CLI::App& app, bool& json) {
  const auto arguments = std::make_shared<DoctorArguments>();
  doctor::Options& options = arguments->options;
  CLI::App* command = app.add_subcommand(
      "doctor", "Find what would make a launch hang; run it instead of the training script");
  command->add_option("--world-size", options.world_size, "The expected number of ranks");
  command->add_option("--nodes", options.nodes, "The expected number of nodes");
  command->add_option("--devices-per-node", options.devices_per_node,
                      "The expected number of ranks per node");
  command->add_option("--device", options.device,
                      "Each rank's device: auto (the default), cpu, cuda or cuda:N");
  command->add_option("--timeout", arguments->timeout,
                      "Timeout in seconds for each check (default 60)");
  command->add_option("--path", arguments->directory, "A directory that all ranks must share")
      ->type_name("DIR");
  command->add_option("--address", options.address, "Rank 0's host; overrides MASTER_ADDR");
  command->add_option("--nccl", arguments->nccl, "The libnccl.so.2 to test")->type_name("FILE");
  command->add_flag("--json", json, "Print one JSON object on each rank, on one line");
  return [arguments, &json] { return run_doctor(*arguments, json); };
}

}  // namespace ckpt::cli
