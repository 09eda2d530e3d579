#include "doctor/rendezvous/endpoint.h"

#include <xxhash.h>

#include "base/strings.h"
#include "base/throw_error.h"

namespace ckpt::doctor {
namespace {

// Above Linux's ephemeral port range, and far from the usual values of MASTER_PORT.
constexpr int kFirstPort = 61000;
constexpr int kPortCount = 4500;
constexpr int kCandidatePortCount = 3;

std::optional<int> get_env_port(const char* name) {
  const OptionalEnvInt port = get_env_int(name);
  if (!port) return std::nullopt;
  if (port->value > UINT16_MAX) {
    throw_error(ErrorCode::kInvalid, "{} is not a port. Set it to a number below 65536.",
                port->to_string());
  }
  return port->value;
}

}  // namespace

RendezvousEndpoint find_endpoint(const LaunchInfo& launch, const Options& options) {
  RendezvousEndpoint endpoint;
  endpoint.address = options.address.value_or(get_env_string("MASTER_ADDR"));
  endpoint.display_name =
      (options.address ? "the address " : "MASTER_ADDR=") + quote_string(endpoint.address);
  endpoint.job_port = options.port ? options.port : get_env_port("MASTER_PORT");
  endpoint.must_be_rank_zero_host =
      !endpoint.address.empty() && get_env_string("TORCHELASTIC_USE_AGENT_STORE") != "True";
  endpoint.is_single_node = launch.world_size() == 1 ||
                            (launch.nodes && launch.nodes->value == 1) ||
                            (launch.local_size && launch.local_size->value == launch.world_size());
  const bool in_step = launch.in_slurm(Slurm::Role::kTask) && !launch.launchers.mpi;
  if (endpoint.address.empty() && endpoint.is_single_node) {
    endpoint.address = "127.0.0.1";
    endpoint.display_name = "this host";
  } else if (endpoint.address.empty() && in_step && !launch.launchers.slurm->hosts.empty()) {
    endpoint.address = launch.launchers.slurm->hosts.front();
    endpoint.display_name = "the step's first node " + quote_string(endpoint.address);
  }

  const std::string key = endpoint.job_port ? std::to_string(*endpoint.job_port)
                          : in_step         ? launch.launchers.slurm->step_id
                                            : launch.launchers.mpi_job;
  const uint64_t digest = XXH3_64bits(key.data(), key.size());
  endpoint.job_id = fmt::format("libckpt-rendezvous-1-{:016x}", digest);
  if (const std::optional<int> port = get_env_port("LIBCKPT_PREFLIGHT_PORT"); port > 0) {
    endpoint.ports = {*port};
    return endpoint;
  }
  for (uint64_t i = 0; std::ssize(endpoint.ports) < kCandidatePortCount; ++i) {
    const int port = kFirstPort + static_cast<int>((digest % kPortCount + i * 997) % kPortCount);
    if (port != endpoint.job_port) endpoint.ports.push_back(port);
  }
  return endpoint;
}

}  // namespace ckpt::doctor
