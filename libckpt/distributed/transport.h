#pragma once

#include <cstddef>
#include <span>

namespace ckpt {

/// Transfers host bytes between ranks over the job's process group. Called on the thread that
/// started the operation. Throws if a peer is lost or does not respond before the deadline.
class Transport {
 public:
  virtual ~Transport() = default;

  /// Called by all ranks, before any of them calls pass().
  virtual void open() = 0;

  /// Sends `out` to rank `to` while receiving `in` from rank `from`.
  virtual void pass(int to, std::span<std::byte> out, int from, std::span<std::byte> in) = 0;
};

}  // namespace ckpt
