#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace ckpt {

/// The stored blocks of one tensor that a rank needs, and that others may need too.
struct BlockSet {
  int64_t tensor = 0;
  uint64_t blocks = 0;  ///< A digest of the set of blocks.
  int64_t bytes = 0;
};

/// Ranks that need identical blocks of `tensors`. Each reads a share, followed by a ring
/// all-gather.
struct Ring {
  int index = 0;  ///< This rank's index in the ring.
  int size = 0;
  int previous = 0;  ///< The rank that this rank receives from.
  int next = 0;
  bool adaptive = true;  ///< Whether to stop forwarding if it is slower than reading.
  std::vector<int64_t> tensors{};
};

/// The other ranks of a collective read.
class PeerExchange {
 public:
  virtual ~PeerExchange() = default;

  /// Collective. Returns this rank's rings, in an order that all ranks share.
  virtual std::vector<Ring> form_rings(std::span<const BlockSet> needs) = 0;

  /// Sends `out` to the next rank while `in` arrives from the previous one.
  virtual void pass(const Ring& ring, std::span<std::byte> out, std::span<std::byte> in) = 0;
};

}  // namespace ckpt
