// The rendezvous server. One process runs it, and also joins it as a client.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "doctor/rendezvous/file_limit.h"
#include "doctor/rendezvous/membership.h"
#include "doctor/rendezvous/network.h"

namespace ckpt::doctor {

/// Reduces the results of all ranks, in rank order, to the job's result.
using ReduceFunction = std::function<StepResult(const StepResults&)>;

/// The code of the finding that aborts the remaining checks.
inline constexpr const char* kLostRanksCode = "lost_ranks";

class RendezvousServer {
 public:
  RendezvousServer(const Job& job, std::shared_ptr<void> host_lock,
                   std::unique_ptr<Acceptor> acceptor, Handshake handshake, Time start,
                   Time deadline);

  /// Processes joining clients without blocking. When the rendezvous is complete or has timed out,
  /// stops listening and broadcasts the RendezvousResult.
  void poll_join();

  /// Collects one step's results without blocking. Returns true once the reduced result is
  /// broadcast.
  bool poll_gather(const ReduceFunction& reduce, Time deadline);

  [[nodiscard]] std::vector<int> get_missing_ranks() const { return find_missing_ranks(members_); }
  [[nodiscard]] bool is_sending() const;

 private:
  struct Client {
    std::unique_ptr<Connection> connection;
    Time deadline;
    std::optional<StepResults> results{};
  };

  void accept_clients();
  void broadcast(const std::string& message);

  const Job& job_;
  ScopedFileLimit file_limit_;
  std::shared_ptr<void> host_lock_;
  std::unique_ptr<Acceptor> acceptor_;
  Handshake handshake_;
  Time start_;
  Time deadline_;
  Time last_join_time_ = now();
  std::vector<Client> pending_clients_;  // Connected, but have not sent a RankInfo yet.
  std::vector<Client> clients_;
  std::vector<RankInfo> members_;  // Parallel to `clients_`.
};

}  // namespace ckpt::doctor
