#include <fmt/format.h>
#include <sys/resource.h>
#include <unistd.h>

#include "doctor/checks/checks.h"
#include "doctor/format_text.h"

namespace ckpt::doctor {
namespace {

namespace fs = std::filesystem;

constexpr double kMiB = 1 << 20;

void check_shared_memory(CheckContext& context, std::vector<Finding>& findings) {
  std::error_code error;
  const fs::space_info space = fs::space("/dev/shm", error);
  const bool usable = !error && access("/dev/shm", W_OK) == 0;
  const auto free_bytes = static_cast<double>(space.available);
  const std::string text =
      usable ? fmt::format("{} free of {}", format_binary_size(free_bytes),
                           format_binary_size(static_cast<double>(space.capacity)))
             : "no space, because it is missing or read-only";
  context.add_note("/dev/shm", text);
  // A container's default of 64 MiB is too little even for data loaders.
  const double required_bytes = (context.membership.uses_gpu ? 512 : 128) * kMiB;
  if (usable && free_bytes >= required_bytes) return;
  findings.push_back(
      {"small_shm",
       fmt::format("/dev/shm has {}. With less than {}, NCCL and data loaders may fail.", text,
                   format_binary_size(required_bytes)),
       "Give the container --shm-size=8g or --ipc=host, or delete the files that earlier jobs left "
       "there.",
       false});
}

void check_locked_memory(CheckContext& context, std::vector<Finding>& findings) {
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  const auto bytes = static_cast<double>(limit.rlim_cur);
  context.add_note("memlock",
                   limit.rlim_cur == RLIM_INFINITY ? "unlimited" : format_binary_size(bytes));
  // InfiniBand pins its buffers. Without it, the usual limit of 8 MiB does no harm.
  std::error_code error;
  const bool infiniband =
      context.membership.host_count > 1 && !fs::is_empty("/dev/infiniband", error) && !error;
  const double required_bytes = (infiniband ? 1024 : 1) * kMiB;
  if (!context.membership.uses_gpu || bytes >= required_bytes) return;
  findings.push_back({"low_memlock",
                      fmt::format("The memlock limit is {}. With less than {}, NCCL may fail to "
                                  "pin its buffers.",
                                  format_binary_size(bytes), format_binary_size(required_bytes)),
                      "Run `ulimit -l unlimited` before the job, or give the container --ulimit "
                      "memlock=-1. Slurm propagates the submitting shell's limit, unless it "
                      "is given --propagate=NONE.",
                      false});
}

void check_job_port(const Job& job, std::vector<Finding>& findings) {
  const RendezvousEndpoint& endpoint = job.endpoint;
  if (job.launch.get_rank() != 0 || !endpoint.must_be_rank_zero_host || !endpoint.job_port) return;
  Network network;
  if (network.listen("127.0.0.1", *endpoint.job_port, 0)) return;
  findings.push_back(
      {"port_in_use",
       fmt::format("MASTER_PORT={} is in use or reserved, so rank 0 could not listen on it.",
                   *endpoint.job_port),
       "Choose another MASTER_PORT, or stop the process that `ss -ltnp` shows on it.", false});
}

}  // namespace

void check_host(CheckContext& context) {
  StepResult result;
  check_shared_memory(context, result.findings);
  check_locked_memory(context, result.findings);
  check_job_port(context.job, result.findings);
  context.share_findings({result}, now() + context.get_timeout());
}

}  // namespace ckpt::doctor
