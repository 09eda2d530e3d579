#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "ckpt/distributed/store.h"

namespace ckpt {

/// Stores messages of any size in a Store. A c10d store drops the connection on a value above 8
/// MiB.
class ChunkedStore {
 public:
  static constexpr size_t kMaxChunkBytes = 4 << 20;

  explicit ChunkedStore(Store& store) : store_(store) {}

  /// The message becomes visible atomically.
  void send(const std::string& key, std::string_view message);

  /// Returns nullopt if the message has not been sent yet.
  std::optional<std::string> receive(const std::string& key);

  /// Removes a message of `size` bytes.
  void remove(const std::string& key, size_t size);

 private:
  Store& store_;
};

}  // namespace ckpt
