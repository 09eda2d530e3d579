#pragma once

#include <string>
#include <utility>
#include <vector>

#include "base/peer_exchange.h"
#include "ckpt/distributed/coordinator.h"
#include "distributed/transport.h"

namespace ckpt {

/// A PeerExchange that plans rings through a Coordinator and sends bytes through a Transport.
class RingExchange final : public PeerExchange {
 public:
  RingExchange(Coordinator& coordinator, Transport& transport, std::string host, bool forced)
      : coordinator_(coordinator), transport_(transport), host_(std::move(host)), forced_(forced) {}

  std::vector<Ring> form_rings(std::span<const BlockSet> block_sets) override;

  void pass(const Ring& ring, std::span<std::byte> out, std::span<std::byte> in) override {
    transport_.pass(ring.next, out, ring.previous, in);
  }

 private:
  Coordinator& coordinator_;
  Transport& transport_;
  std::string host_;
  bool forced_;
};

}  // namespace ckpt
