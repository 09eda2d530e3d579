// Leases, which keep a second writer off a path without relying on file locks.
//
// A writer creates its lease and then lists the others, so of two concurrent writers at least one
// sees the other. Each backend revokes a lease in a way that makes its writer's commit fail, so
// wrongly revoking the lease of a running writer fails its save but corrupts nothing.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "ckpt/storage/storage.h"

namespace ckpt {

/// A lease that has not been renewed for this long may be revoked.
inline constexpr std::chrono::seconds kLeaseDuration{30};

/// This process's side of a lease.
class LeaseHolder {
 public:
  LeaseHolder();
  LeaseHolder(const LeaseHolder&) = delete;
  LeaseHolder& operator=(const LeaseHolder&) = delete;
  ~LeaseHolder();

  [[nodiscard]] uint64_t id() const { return id_; }

  /// "save-<transaction ID>-<digest of boot ID and PID namespace>-<PID>-<process start time>"
  [[nodiscard]] const std::string& name() const { return name_; }

  /// Calls `renew` periodically on a background thread, ignoring its errors.
  void start_renewal(std::function<void()> renew);
  void stop_renewal() { renewal_thread_ = {}; }

 private:
  uint64_t id_;
  std::string name_;
  std::jthread renewal_thread_;
};

bool is_lease_name(std::string_view name);

/// Returns the 16 hexadecimal digits of the transaction ID. Requires is_lease_name(name).
std::string_view get_lease_transaction_id(std::string_view name);

/// Throws kInvalid unless is_lease_name(name).
uint64_t parse_lease_transaction_id(std::string_view name);

enum class WriterState { kDead, kRunning, kUnknown };

/// Returns kUnknown for a writer on another host or in another PID namespace.
WriterState get_writer_state(std::string_view lease_name);

struct LeaseInfo {
  Path path;
  std::chrono::seconds age{};  ///< Since the last renewal, by the storage server's clock.
};

/// Returns the leases of the other writers of `target` once all are dead or expired, and throws
/// kBusy if one is active. With `wait`, polls `list_leases` until each lease of a writer in an
/// unknown state expires or is renewed, which takes at most about kLeaseDuration.
std::vector<LeaseInfo> wait_for_revocable_leases(
    const Path& target, bool wait, const std::function<std::vector<LeaseInfo>()>& list_leases);

[[noreturn]] void throw_path_busy(const Path& target);
[[noreturn]] void throw_lease_revoked(const Path& target);

}  // namespace ckpt
