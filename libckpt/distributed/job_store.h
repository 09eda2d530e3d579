#pragma once

#include <memory>
#include <optional>
#include <string>

#include "ckpt/base/device.h"
#include "ckpt/distributed/coordinator.h"
#include "distributed/transport.h"

namespace ckpt {

/// A Store built on c10d's compare_set(), because c10d's get() blocks until the key exists.
class JobStore : public Store {
 public:
  std::optional<std::string> get(const std::string& key) final;
  std::string set_once(const std::string& key, const std::string& value) final;

  /// Whether the job's process group can send from the host, or from a GPU.
  [[nodiscard]] virtual bool can_send_from(Device /*device*/) const { return false; }

  /// Returns a transport that sends through `device`. Requires can_send_from(device).
  virtual std::unique_ptr<Transport> transport(Device /*device*/, Seconds /*timeout*/) {
    return nullptr;
  }

 protected:
  /// Sets `key` to `desired` if its value is `expected`, which is empty for an absent key. Returns
  /// the resulting value, or `expected` if the key is absent.
  virtual std::string compare_set(const std::string& key, const std::string& expected,
                                  const std::string& desired) = 0;

  /// Throws kInterrupted for an unreachable store.
  [[noreturn]] static void throw_store_unreachable(const std::string& cause);
};

}  // namespace ckpt
