#include "doctor/rendezvous/rendezvous.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cctype>
#include <future>
#include <thread>

#include "doctor/format_text.h"

namespace ckpt::doctor {
namespace {

// How long after a deadline to wait for a message that was sent at the deadline.
constexpr Seconds kDeliveryGracePeriod{0.6};
constexpr size_t kMaxIpCount = 4;
// A name server may reject some queries when all ranks of a large job resolve at once.
constexpr Seconds kDnsRetryTimeout{5};

bool is_valid_host_name(const std::string& address) {
  return std::ranges::all_of(address, [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '.' || c == '-' || c == '_';
  });
}

}  // namespace

void Rendezvous::wait(Time deadline) {
  network_.wait(get_poll_interval(deadline));
  if (job_.options.interrupt) job_.options.interrupt();
}

void Rendezvous::flush() {
  const Time deadline = now() + kDeliveryGracePeriod;
  while (((server_ && server_->is_sending()) || (connection_ && connection_->is_sending())) &&
         now() < deadline) {
    wait(deadline);
  }
}

void Rendezvous::log_wait(Time start, const std::string& description) {
  next_log_time_ += Seconds(30);
  if (!job_.options.log) return;
  job_.options.log(fmt::format("rank {} has waited {:.0f} s for {}", job_.launch.get_rank(),
                               (now() - start).count(), description));
}

ResolvedHost Rendezvous::resolve_address(Time deadline) {
  // srun and mpirun start only on running hosts. Otherwise a container's name may resolve later.
  const bool all_hosts_running = job_.launch.launcher == Launcher::kSrun ||
                                 job_.launch.launcher == Launcher::kMpirun ||
                                 job_.launch.world_size() == 1;
  const Time start = now();
  ResolvedHost resolved{.error_message = "the name server does not respond"};
  std::future<ResolvedHost> lookup;
  for (Time next_lookup_time = start; now() < deadline;) {
    if (!lookup.valid() && now() >= next_lookup_time) {
      // getaddrinfo() cannot be cancelled, so the thread is detached.
      std::packaged_task<ResolvedHost(std::string)> task(resolve_host);
      lookup = task.get_future();
      std::thread(std::move(task), job_.endpoint.address).detach();
    }
    if (lookup.valid() &&
        lookup.wait_for(get_poll_interval(deadline)) == std::future_status::ready) {
      resolved = lookup.get();
      if (!resolved.ips.empty() || !is_valid_host_name(job_.endpoint.address)) break;
      if (all_hosts_running && (!resolved.temporary || now() - start > kDnsRetryTimeout)) break;
      next_lookup_time = now() + Seconds(0.5);
    }
    wait(lookup.valid() ? now() : deadline);
    if (now() - start > next_log_time_) log_wait(start, job_.endpoint.display_name + " to resolve");
  }
  resolved.ips.resize(std::min(resolved.ips.size(), kMaxIpCount));
  return resolved;
}

void Rendezvous::try_start_server(const ResolvedHost& resolved, Time start, Time deadline) {
  const RendezvousEndpoint& endpoint = job_.endpoint;
  const auto local_ip =
      std::ranges::find_if(resolved.ips, [&](const auto& ip) { return network_.is_local(ip); });
  // Rank 0 listens even if the address is not local, because it may be forwarded to this host.
  if (local_ip == resolved.ips.end() && job_.launch.get_rank() != 0) return;
  const std::shared_ptr<void> host_lock = network_.try_lock_name(endpoint.job_id);
  if (!host_lock) return;
  // A host name often resolves to loopback locally, while other hosts use an external interface.
  const bool only_loopback =
      local_ip != resolved.ips.end() && is_loopback(*local_ip) &&
      (endpoint.is_single_node || endpoint.address == *local_ip || endpoint.address == "localhost");
  for (const int port : endpoint.ports) {
    if (auto acceptor = network_.listen(only_loopback ? *local_ip : "", port, kMaxRequestBytes)) {
      server_ =
          std::make_unique<RendezvousServer>(job_, host_lock, std::move(acceptor),
                                             Handshake{endpoint.job_id, nonce_}, start, deadline);
      break;
    }
  }
  all_ports_in_use_ = !server_;
}

std::optional<Handshake> Rendezvous::poll_handshake(std::vector<ConnectAttempt>& attempts) {
  for (ConnectAttempt& attempt : attempts) {
    if (!attempt.connection) continue;
    if (const std::optional<std::string> message = attempt.connection->receive()) {
      std::optional<Handshake> handshake = decode<Handshake>(*message);
      if (handshake && handshake->job_id == job_.endpoint.job_id) {
        connection_ = std::move(attempt.connection);
        for (ConnectAttempt& other : attempts) other.connection = nullptr;
        return handshake;
      }
      attempt.connection = nullptr;
    } else if (const std::error_code error = attempt.connection->error()) {
      if (&attempt == &attempts.front()) connect_error_ = error;
      attempt.connection = nullptr;
    }
  }
  return std::nullopt;
}

Finding Rendezvous::make_no_response_finding(const ResolvedHost& resolved, Seconds elapsed) const {
  const RendezvousEndpoint& endpoint = job_.endpoint;
  const std::string ports = fmt::format("{}", fmt::join(endpoint.ports, ", "));
  if (all_ports_in_use_) {
    return {
        "no_answer",
        fmt::format("The rendezvous cannot listen on this host: all of its ports ({}) are in use.",
                    ports),
        "Set LIBCKPT_PREFLIGHT_PORT to a free port, the same on all ranks."};
  }
  const bool is_rank_zero = job_.launch.get_rank() == 0;
  return {"no_answer",
          fmt::format("No response from {} ({}, ports {}) in {:.1f} s: {}. {}",
                      endpoint.display_name, join_truncated(resolved.ips), ports, elapsed.count(),
                      connect_error_ ? connect_error_.message() : "no reply",
                      is_rank_zero ? "This is rank 0, so the address does not belong to its host."
                                   : "Rank 0 is missing, or cannot be reached there."),
          fmt::format("{}Set MASTER_ADDR to an address of rank 0's host that all nodes can reach. "
                      "If a firewall separates them, "
                      "open a port and name it in LIBCKPT_PREFLIGHT_PORT.",
                      is_rank_zero ? "" : "Look for an earlier error from rank 0. ")};
}

RendezvousResult Rendezvous::join(RankInfo member, Time start, Time deadline) {
  const RendezvousEndpoint& endpoint = job_.endpoint;
  const ResolvedHost resolved = resolve_address(deadline);
  if (resolved.ips.empty()) {
    return {.findings = {{"bad_address",
                          fmt::format("On {}, {} does not resolve: {}.", member.host,
                                      endpoint.display_name, resolved.error_message),
                          "Set MASTER_ADDR to one name or IP address of rank 0's host, with no "
                          "port. In Slurm that is the first line of: scontrol show hostnames."}}};
  }
  if (member.world_size == 1) {
    RendezvousResult membership = validate_membership(job_, {member}, now() - start);
    membership.nonce = nonce_;
    return membership;
  }

  std::vector<ConnectAttempt> attempts;
  for (const int port : endpoint.ports) {
    for (const std::string& ip : resolved.ips) attempts.push_back({ip, port});
  }
  member.job_id = endpoint.job_id;
  const std::vector<Finding> local_findings = member.findings;
  const Time first_attempt_time = now();
  for (Time next_attempt_time = first_attempt_time;
       now() < deadline + (connection_ ? kDeliveryGracePeriod : Seconds(0));) {
    if (!connection_ && now() >= next_attempt_time) {
      if (!server_ && !member.exits_early) try_start_server(resolved, start, deadline);
      const Seconds connect_duration = now() - first_attempt_time;
      for (ConnectAttempt& attempt : attempts) {
        // Delay the fallback ports: they are rarely needed and may belong to other services.
        if (attempt.connection ||
            (attempt.port != endpoint.ports[0] && connect_duration < Seconds(0.1))) {
          continue;
        }
        attempt.connection = network_.connect(attempt.ip, attempt.port, kMaxReplyBytes);
      }
      next_attempt_time = now() + std::clamp(connect_duration / 4, Seconds(0.01), Seconds(0.2));
    }
    wait(connection_ ? deadline + kDeliveryGracePeriod : next_attempt_time);
    if (server_) server_->poll_join();

    if (const std::optional<Handshake> handshake =
            connection_ ? std::nullopt : poll_handshake(attempts)) {
      member.findings = local_findings;
      const auto is_local = [&](const std::string& ip) { return network_.is_local(ip); };
      if (handshake->server_nonce != nonce_) {
        // With ip_nonlocal_bind, a host can mistake any address for a local one.
        server_ = nullptr;
        if (member.rank == 0 && endpoint.must_be_rank_zero_host &&
            std::ranges::none_of(resolved.ips, is_local)) {
          member.findings.push_back(
              {"bad_address",
               fmt::format("{} resolves to a host other than rank 0's, so the ranks could not "
                           "connect to rank 0.",
                           endpoint.display_name),
               fmt::format("Set MASTER_ADDR to an address of {}.", member.host)});
        }
      }
      member.timeout = std::max(0.0, (deadline - now()).count());
      connection_->send(encode(member));
      if (member.exits_early) break;
    }
    if (const std::optional<std::string> message =
            connection_ ? connection_->receive() : std::nullopt) {
      flush();
      if (const std::optional<RendezvousResult> membership = decode<RendezvousResult>(*message)) {
        return *membership;
      }
      connection_ = nullptr;
    }
    // The server exited; another process takes over.
    if (connection_ && connection_->error()) connection_ = nullptr;
    if (now() - start > next_log_time_ && (server_ || !connection_)) {
      const std::string hint = get_missing_rank_hints(job_);
      log_wait(start, (connection_ ? format_rank_list(server_->get_missing_ranks())
                                   : "a response from " + endpoint.display_name) +
                          (hint.empty() ? "" : ". " + hint));
    }
  }
  if (server_) server_->poll_join();  // Other ranks may have joined, though this one did not.
  flush();
  return {.findings = {make_no_response_finding(resolved, now() - start)}};
}

StepResult Rendezvous::exchange(const StepResults& local_results, const ReduceFunction& reduce,
                                Time deadline) {
  if (!connection_) {
    StepResult result = reduce(local_results);
    if (!result.data_by_rank.empty()) result.data = result.data_by_rank[0];
    return result;
  }
  deadline = std::max(deadline, now()) + Seconds(2);  // Allows for ranks killing their children.
  connection_->send(encode(local_results));
  for (bool reduced = !server_; !connection_->error() && now() < deadline + kDeliveryGracePeriod;) {
    wait(deadline + kDeliveryGracePeriod);
    if (!reduced) reduced = server_->poll_gather(reduce, deadline);
    const std::optional<std::string> message = connection_->receive();
    if (!message) continue;
    flush();
    const std::optional<StepResult> result = decode<StepResult>(*message);
    if (!result) break;
    if (!result->findings.empty() && result->findings[0].code == kLostRanksCode) {
      throw RankLost{result->findings[0]};
    }
    return *result;
  }
  throw RankLost{{kLostRanksCode,
                  fmt::format("After the rendezvous, the rank at {} stopped responding.",
                              job_.endpoint.display_name),
                  kLostRankHint}};
}

}  // namespace ckpt::doctor
