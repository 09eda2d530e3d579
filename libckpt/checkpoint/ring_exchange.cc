#include "checkpoint/ring_exchange.h"

#include <messages_generated.h>

#include <algorithm>

#include "distributed/ring_plan.h"
#include "planning/index/tables.h"

namespace ckpt {
namespace {

using Messages = std::vector<std::string>;

std::string encode_ring_assignment(const std::vector<Ring>& rings, bool open_transport) {
  Builder builder;
  const auto tables = write_tables(builder, rings, [&](const Ring& ring) {
    return fb::CreateRingDirect(builder, ring.index, ring.size, ring.previous, ring.next,
                                ring.adaptive, &ring.tensors);
  });
  return finish_buffer(builder, fb::CreateRingAssignment(builder, tables, open_transport));
}

// Runs on rank 0. Maps the RingRequest of each rank to its RingAssignment.
Messages assign_rings(const Messages& messages, bool forced) {
  std::vector<std::vector<BlockSet>> block_sets;
  std::vector<std::string> hosts;
  for (const std::string& message : messages) {
    const auto& request = get_verified_root<fb::RingRequest>(message);
    block_sets.push_back(read_structs<BlockSet>(request.block_sets()));
    hosts.push_back(request.host()->str());
  }
  const std::vector<std::vector<Ring>> rings = plan_rings(block_sets, hosts, forced);
  if (std::ranges::all_of(rings, &std::vector<Ring>::empty))
    return {encode_ring_assignment({}, /*open_transport=*/false)};
  Messages replies;
  for (const std::vector<Ring>& rank_rings : rings)
    replies.push_back(encode_ring_assignment(rank_rings, /*open_transport=*/true));
  return replies;
}

}  // namespace

std::vector<Ring> RingExchange::form_rings(std::span<const BlockSet> block_sets) {
  Builder builder;
  const auto structs = write_structs<fb::BlockSet>(builder, block_sets);
  const auto host = builder.CreateString(host_);
  const std::string reply = coordinator_.exchange(
      finish_buffer(builder, fb::CreateRingRequest(builder, structs, host)),
      [&](const Messages& messages) { return assign_rings(messages, forced_); });
  const auto& assignment = get_verified_root<fb::RingAssignment>(reply);
  if (assignment.open_transport()) transport_.open();
  std::vector<Ring> rings;
  for (const fb::Ring* ring : *assignment.rings()) {
    rings.push_back({ring->index(), ring->size(), ring->previous(), ring->next(), ring->adaptive(),
                     read_numbers(ring->tensors())});
  }
  return rings;
}

}  // namespace ckpt
