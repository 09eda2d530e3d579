#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/peer_exchange.h"
#include "ckpt/distributed/coordinator.h"
#include "distributed/transport.h"
#include "planning/restore/match.h"

namespace ckpt {

/// How ranks that need the same bytes avoid redundant reads from storage.
struct Sharing {
  Transport* transport = nullptr;     ///< If null, ranks share only their host's page cache.
  bool always = false;                ///< Use `transport` even if it is not expected to be faster.
  std::optional<std::string> host{};  ///< Identifies the page cache. Defaults to get_host_id().
};

/// One rank's plan for a restore, and its reads. run_restore() adds the steps that need an adapter.
class Restore {
 public:
  /// Collective. Throws unless all ranks have opened the same checkpoint and their targets match
  /// it. All arguments except `options` must outlive this object.
  Restore(Source& source, const State& target, const MatchOptions& options,
          Coordinator& coordinator, const Sharing& sharing = {});

  [[nodiscard]] const RestorePlan& plan() const { return plan_; }

  /// Fills tensors of `targets`. If `collective`, every rank must call it, even with nothing to
  /// read.
  void read(const State& targets, std::span<const TensorCopy> copies, bool collective);

  /// Collective. Waits until all ranks are ready, calls `on_commit`, and fills the plan's tensors.
  void fill_in_place(const std::function<void()>& on_commit = {});

 private:
  Source& source_;
  const State& target_;
  Coordinator& coordinator_;
  RestorePlan plan_;
  std::unique_ptr<PeerExchange> peers_;
};

/// Returns the reads that perform `copies` into `targets`, one per local shard.
std::vector<Read> make_reads(const State& targets, std::span<const TensorCopy> copies);

/// Throws kMismatch if `report` has missing or unexpected names.
void check_report_complete(const RestoreReport& report, const SourceInfo& source);

/// Returns `error` with a warning that the target state is partly overwritten.
Error make_partly_overwritten_error(const Error& error);

}  // namespace ckpt
