// Non-blocking sockets for the rendezvous. A message is a 4-byte length followed by that many
// bytes. All I/O happens inside Network::wait(), on the calling thread.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <system_error>
#include <vector>

#include "doctor/clock.h"

namespace ckpt::doctor {

/// A connection, closed when destroyed.
class Connection {
 public:
  virtual ~Connection() = default;

  virtual void send(const std::string& message) = 0;
  [[nodiscard]] virtual bool is_sending() const = 0;

  /// Returns the next message if it has arrived. Reading pauses until that message is consumed.
  virtual std::optional<std::string> receive() = 0;

  /// The error that ended the connection, such as an oversized message.
  [[nodiscard]] virtual std::error_code error() const = 0;
};

/// A listening socket, closed when destroyed.
class Acceptor {
 public:
  virtual ~Acceptor() = default;

  /// Returns a pending connection, or null.
  virtual std::unique_ptr<Connection> accept() = 0;
};

/// The event loop. Must outlive the connections and acceptors that it creates.
class Network {
 public:
  Network();
  ~Network();

  /// Returns after at least one I/O event, or after `timeout`.
  void wait(Seconds timeout);

  std::unique_ptr<Connection> connect(const std::string& ip, int port, size_t max_message_bytes);

  /// An empty `ip` means all local addresses. Returns null if `port` cannot be bound.
  std::unique_ptr<Acceptor> listen(const std::string& ip, int port, size_t max_message_bytes);

  /// Locks `name` within this network namespace. Returns null if another process holds the lock.
  std::shared_ptr<void> try_lock_name(const std::string& name);

  /// Whether `ip` is an address of this host.
  bool is_local(const std::string& ip);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

struct ResolvedHost {
  std::vector<std::string> ips{};
  std::string error_message{};  ///< Set if `ips` is empty.
  bool temporary = false;       ///< The lookup failed with EAI_AGAIN and may succeed later.
};

/// Blocks for as long as the system's resolver takes.
ResolvedHost resolve_host(const std::string& host);

bool is_loopback(const std::string& ip);

}  // namespace ckpt::doctor
