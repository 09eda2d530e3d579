#include "ckpt/doctor/preflight.h"

#include <algorithm>

#include "base/environment.h"
#include "base/throw_error.h"
#include "doctor/check_context.h"
#include "doctor/format_text.h"

namespace ckpt::doctor {

Seconds get_default_timeout() { return get_env_seconds("LIBCKPT_PREFLIGHT_TIMEOUT", 60); }

void check_timeout(Seconds timeout) {
  if (timeout > Seconds(0) && timeout <= std::chrono::days(7)) return;
  throw_error(ErrorCode::kInvalid,
              "the timeout is {}. Give a number of seconds above 0, up to a week.",
              timeout.count());
}

bool preflight_enabled() {
  const OptionalEnvInt setting = get_env_int("LIBCKPT_PREFLIGHT");
  return !setting || setting->value != 0;
}

Report check_variables(const Options& options) { return CheckContext(options).report; }

Report check_launch(const Options& options) {
  CheckContext context(options);
  context.join_rendezvous("preflight");
  return context.report;
}

Finding diagnose_stall(const Report& report, Seconds elapsed) {
  const std::string cause = fmt::format(
      "All {} ranks joined the rendezvous, but their first collective has not finished after {:g} "
      "s",
      report.world_size, elapsed.count());
  const char* const common_hint =
      "Look for an earlier error from another rank. If the job is only slow, raise "
      "LIBCKPT_PREFLIGHT_TIMEOUT.";
  if (!report.gpu) {
    return {"stalled_collective", cause + ".",
            fmt::format("Set GLOO_SOCKET_IFNAME to a network interface that connects the nodes. {}",
                        common_hint)};
  }
  return {"stalled_collective",
          fmt::format("{}{}{}.", cause,
                      report.job_gpus.empty() ? "" : " on these GPUs: ", report.job_gpus),
          fmt::format("Run `ckpt doctor` instead of the script: it tests the likely cause, broken "
                      "peer-to-peer traffic. {} {} {}",
                      kPeerToPeerHint, kNetworkHint, common_hint)};
}

bool Report::ok() const { return std::ranges::none_of(findings, &Finding::fatal); }

void Report::require_ok() const {
  if (ok()) return;
  std::string lines;
  for (const Finding& finding : findings) {
    if (finding.fatal) lines += "\n- " + finding.text();
  }
  throw_error(ErrorCode::kLaunch, "this launch would hang or fail (reported by rank {} on {}):{}",
              rank, host, lines);
}

}  // namespace ckpt::doctor

namespace ckpt {

void preflight(const doctor::Options& options) {
  if (!doctor::preflight_enabled()) return;
  doctor::Options options_with_log = options;
  if (!options_with_log.log)
    options_with_log.log = [](const std::string& line) { fmt::print(stderr, "{}\n", line); };
  const doctor::Report report = doctor::check_launch(options_with_log);
  for (const doctor::Finding& finding : report.findings) {
    if (!finding.fatal) options_with_log.log(finding.text());
  }
  report.require_ok();
}

}  // namespace ckpt
