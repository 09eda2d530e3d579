#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace ckpt {

/// A key-value store that all ranks share, such as a c10d Store. No call waits for a key. Calls
/// throw Error if the store is unreachable.
class Store {
 public:
  virtual ~Store() = default;

  virtual void set(const std::string& key, const std::string& value) = 0;
  virtual std::optional<std::string> get(const std::string& key) = 0;

  /// Sets `key` unless it already has a value. Returns its resulting value.
  virtual std::string set_once(const std::string& key, const std::string& value) = 0;

  /// Adds `amount` to a counter, which starts at 0, and returns the sum.
  virtual int64_t add(const std::string& key, int64_t amount) = 0;

  virtual void remove(const std::string& key) = 0;
};

}  // namespace ckpt
