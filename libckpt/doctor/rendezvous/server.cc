#include "doctor/rendezvous/server.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "doctor/format_text.h"

namespace ckpt::doctor {
namespace {

// A client that is disconnected by either of these limits reconnects.
constexpr Seconds kJoinMessageTimeout{10};
constexpr size_t kMaxPendingClients = 512;
// Bounds memory use while still admitting the duplicate ranks of a misconfigured launch.
constexpr size_t kMaxExtraMembers = 1024;

bool is_valid_rank_info(const RankInfo& member, const std::string& job_id) {
  return member.job_id == job_id && member.rank >= 0 && member.rank < member.world_size &&
         member.world_size <= kMaxRankCount && member.timeout >= 0;
}

}  // namespace

RendezvousServer::RendezvousServer(const Job& job, std::shared_ptr<void> host_lock,
                                   std::unique_ptr<Acceptor> acceptor, Handshake handshake,
                                   Time start, Time deadline)
    : job_(job),
      host_lock_(std::move(host_lock)),
      acceptor_(std::move(acceptor)),
      handshake_(std::move(handshake)),
      start_(start),
      deadline_(deadline) {}

void RendezvousServer::accept_clients() {
  for (auto& [connection, deadline, unused] : pending_clients_) {
    if (const std::optional<std::string> message = connection->receive()) {
      std::optional<RankInfo> member = decode<RankInfo>(*message);
      if (member && is_valid_rank_info(*member, handshake_.job_id) &&
          members_.size() < 2 * static_cast<size_t>(job_.launch.world_size()) + kMaxExtraMembers) {
        last_join_time_ = now();
        clients_.push_back({std::move(connection), now() + Seconds(member->timeout)});
        members_.push_back(std::move(*member));
      }
      connection = nullptr;
    } else if (connection->error() || now() > deadline) {
      connection = nullptr;
    }
  }
  std::erase_if(pending_clients_, [](const Client& client) { return !client.connection; });
  for (size_t accepted_count = 0; accepted_count < kMaxPendingClients / 2; ++accepted_count) {
    std::unique_ptr<Connection> connection = acceptor_->accept();
    if (!connection) break;
    connection->send(encode(handshake_));
    if (pending_clients_.size() == kMaxPendingClients) {
      pending_clients_.erase(pending_clients_.begin());
    }
    pending_clients_.push_back({std::move(connection), now() + kJoinMessageTimeout});
  }
}

void RendezvousServer::poll_join() {
  if (!acceptor_) return;
  accept_clients();
  Time end = deadline_;
  for (size_t i = clients_.size(); i-- > 0;) {
    if (members_[i].exits_early) continue;
    if (clients_[i].connection->error()) {  // The process exited, so its rank is missing again.
      clients_.erase(clients_.begin() + static_cast<ptrdiff_t>(i));
      members_.erase(members_.begin() + static_cast<ptrdiff_t>(i));
    } else {
      end = std::min(end, clients_[i].deadline);
    }
  }
  if (const std::optional<Seconds> grace_period = get_grace_period(job_, members_)) {
    end = std::min(end, last_join_time_ + *grace_period);
  }
  if (now() < end || members_.empty()) return;

  // Close before broadcasting, so that a rank starting its next rendezvous cannot join this one.
  acceptor_ = nullptr;
  host_lock_ = nullptr;
  pending_clients_.clear();
  RendezvousResult membership = validate_membership(job_, members_, now() - start_);
  membership.nonce = handshake_.server_nonce;
  broadcast(encode(membership));
}

bool RendezvousServer::poll_gather(const ReduceFunction& reduce, Time deadline) {
  StepResults lost;
  bool waiting = false;
  for (size_t i = 0; i < clients_.size(); ++i) {
    auto& [connection, unused, results] = clients_[i];
    if (results) continue;
    if (const std::optional<std::string> message = connection->receive()) {
      results = decode<StepResults>(*message);
    }
    if (results && results->size() == 1) continue;
    results.reset();
    lost.push_back({.rank = members_[i].rank, .host = members_[i].host});
    waiting |= !connection->error();
  }
  if (waiting && now() < deadline) return false;

  StepResults gathered;
  for (Client& client : clients_) {
    if (auto results = std::exchange(client.results, {})) gathered.push_back(results->front());
  }
  std::ranges::sort(gathered, {}, &StepResult::rank);
  const Finding finding{
      kLostRanksCode,
      fmt::format("After the rendezvous, {} stopped responding.", format_ranks_by_host(lost)),
      kLostRankHint};
  StepResult reply = lost.empty() ? reduce(gathered) : StepResult{.findings = {finding}};
  for (size_t i = 0; i < clients_.size(); ++i) {
    if (!reply.data_by_rank.empty()) reply.data = reply.data_by_rank.at(members_[i].rank);
    clients_[i].connection->send(encode(reply));
  }
  return true;
}

bool RendezvousServer::is_sending() const {
  return std::ranges::any_of(clients_,
                             [](const Client& client) { return client.connection->is_sending(); });
}

void RendezvousServer::broadcast(const std::string& message) {
  for (const Client& client : clients_) client.connection->send(message);
}

}  // namespace ckpt::doctor
