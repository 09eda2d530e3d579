// One process's side of the rendezvous and of the collective steps that follow it.
//
// The first process on the endpoint's host to take the host lock runs the server, so there is a
// result even if rank 0 is missing or duplicated.
#pragma once

#include <memory>

#include "base/nonce.h"
#include "doctor/rendezvous/server.h"

namespace ckpt::doctor {

class Rendezvous {
 public:
  /// Thrown by exchange() when a rank has stopped responding.
  struct RankLost {
    Finding finding;
  };

  explicit Rendezvous(const Job& job) : job_(job) {}

  /// Blocks until shortly after `deadline` at most. Does not wait for the result if
  /// `member.exits_early` is set.
  RendezvousResult join(RankInfo member, Time start, Time deadline);

  /// Collective, after a successful join(): returns `reduce` applied to the results of a step that
  /// all ranks finish by `deadline`. In a job of several ranks, `local_results` has exactly one
  /// element.
  StepResult exchange(const StepResults& local_results, const ReduceFunction& reduce,
                      Time deadline);

 private:
  struct ConnectAttempt {
    std::string ip;
    int port = 0;
    std::unique_ptr<Connection> connection{};
  };

  ResolvedHost resolve_address(Time deadline);
  void try_start_server(const ResolvedHost& resolved, Time start, Time deadline);
  std::optional<Handshake> poll_handshake(std::vector<ConnectAttempt>& attempts);
  Finding make_no_response_finding(const ResolvedHost& resolved, Seconds elapsed) const;
  void log_wait(Time start, const std::string& description);
  void wait(Time deadline);
  void flush();

  const Job& job_;
  std::string nonce_ = make_nonce();
  Network network_;
  std::unique_ptr<RendezvousServer> server_;
  std::unique_ptr<Connection> connection_;
  bool all_ports_in_use_ = false;
  std::error_code connect_error_;
  Seconds next_log_time_{10};
};

}  // namespace ckpt::doctor
