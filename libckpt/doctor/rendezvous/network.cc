#include "doctor/rendezvous/network.h"

#include <arpa/inet.h>

#include <asio/io_context.hpp>
#include <asio/ip/tcp.hpp>
#include <asio/ip/v6_only.hpp>
#include <asio/local/datagram_protocol.hpp>
#include <asio/read.hpp>
#include <asio/write.hpp>
#include <utility>

namespace ckpt::doctor {
namespace {

using asio::ip::tcp;

// The state of a connection, kept alive by its pending handlers.
struct Stream : std::enable_shared_from_this<Stream> {
  Stream(tcp::socket open_socket, size_t max_message_bytes)
      : socket(std::move(open_socket)), max_message_bytes(max_message_bytes) {}

  // A handler that runs `next` unless the operation failed.
  auto on_success(auto next) {
    return [self = shared_from_this(), next](std::error_code result, auto...) {
      if (!result) return next();
      self->error = result;
    };
  }

  void start() {
    std::error_code ignored;
    socket.set_option(tcp::no_delay(true), ignored);
    read();
  }

  void read() {
    asio::async_read(socket, asio::buffer(&length, sizeof length),
                     on_success([this] { read_body(); }));
  }

  void read_body() {
    if (ntohl(length) > max_message_bytes) {
      error = std::make_error_code(std::errc::message_size);
      return;
    }
    incoming.resize(ntohl(length));
    asio::async_read(socket, asio::buffer(incoming), on_success([this] { complete = true; }));
  }

  void write() {
    if (!writing.empty() || queued.empty()) return;
    writing = std::exchange(queued, {});
    asio::async_write(socket, asio::buffer(writing), on_success([this] {
                        writing.clear();
                        write();
                      }));
  }

  tcp::socket socket;
  size_t max_message_bytes;
  uint32_t length = 0;
  std::string incoming;
  bool complete = false;
  std::string queued;
  std::string writing;
  std::error_code error;
};

class TcpConnection final : public Connection {
 public:
  explicit TcpConnection(std::shared_ptr<Stream> stream) : stream_(std::move(stream)) {}

  ~TcpConnection() override {
    std::error_code ignored;
    stream_->socket.close(ignored);
  }

  void send(const std::string& message) override {
    const uint32_t length = htonl(message.size());
    stream_->queued.append(reinterpret_cast<const char*>(&length), sizeof length).append(message);
    stream_->write();
  }

  [[nodiscard]] bool is_sending() const override {
    return !stream_->writing.empty() && !stream_->error;
  }

  std::optional<std::string> receive() override {
    if (!std::exchange(stream_->complete, false)) return std::nullopt;
    std::string message = std::exchange(stream_->incoming, {});
    stream_->read();
    return message;
  }

  [[nodiscard]] std::error_code error() const override { return stream_->error; }

 private:
  std::shared_ptr<Stream> stream_;
};

class TcpAcceptor final : public Acceptor {
 public:
  TcpAcceptor(tcp::acceptor acceptor, size_t max_message_bytes)
      : acceptor_(std::move(acceptor)), max_message_bytes_(max_message_bytes) {}

  std::unique_ptr<Connection> accept() override {
    std::error_code error;
    tcp::socket socket = acceptor_.accept(error);
    if (!error) {
      const auto stream = std::make_shared<Stream>(std::move(socket), max_message_bytes_);
      stream->start();
      return std::make_unique<TcpConnection>(stream);
    }
    // Make the next incoming connection wake Network::wait().
    if (error == asio::error::would_block && !std::exchange(*wait_pending_, true)) {
      acceptor_.async_wait(
          tcp::acceptor::wait_read,
          [wait_pending = wait_pending_](std::error_code) { *wait_pending = false; });
    }
    return nullptr;
  }

 private:
  tcp::acceptor acceptor_;
  size_t max_message_bytes_;
  std::shared_ptr<bool> wait_pending_ = std::make_shared<bool>(false);
};

}  // namespace

struct Network::State {
  asio::io_context io{1};
  asio::executor_work_guard<asio::io_context::executor_type> work{io.get_executor()};
};

Network::Network() : state_(std::make_unique<State>()) {}
Network::~Network() = default;

void Network::wait(Seconds timeout) {
  state_->io.run_one_for(std::chrono::ceil<std::chrono::milliseconds>(timeout));
  state_->io.poll();
}

std::unique_ptr<Connection> Network::connect(const std::string& ip, int port,
                                             size_t max_message_bytes) {
  const auto stream = std::make_shared<Stream>(tcp::socket(state_->io), max_message_bytes);
  stream->socket.async_connect(tcp::endpoint(asio::ip::make_address(ip), port),
                               stream->on_success([raw = stream.get()] { raw->start(); }));
  return std::make_unique<TcpConnection>(stream);
}

std::unique_ptr<Acceptor> Network::listen(const std::string& ip, int port,
                                          size_t max_message_bytes) {
  const tcp::endpoint endpoint(asio::ip::make_address(ip.empty() ? "::" : ip), port);
  tcp::acceptor acceptor(state_->io);
  try {
    acceptor.open(endpoint.protocol());
    if (ip.empty()) acceptor.set_option(asio::ip::v6_only(false));
    acceptor.set_option(tcp::acceptor::reuse_address(true));
    acceptor.bind(endpoint);
    acceptor.listen();
    acceptor.non_blocking(true);
  } catch (const std::system_error& error) {
    const bool lacks_ipv6 = ip.empty() && error.code() != asio::error::address_in_use;
    return lacks_ipv6 ? listen("0.0.0.0", port, max_message_bytes) : nullptr;
  }
  return std::make_unique<TcpAcceptor>(std::move(acceptor), max_message_bytes);
}

// Like a port, an abstract socket name is per network namespace and is released on process exit.
std::shared_ptr<void> Network::try_lock_name(const std::string& name) {
  using Local = asio::local::datagram_protocol;
  const auto socket = std::make_shared<Local::socket>(state_->io, Local());
  std::error_code error;
  socket->bind(Local::endpoint('\0' + name), error);
  return error ? nullptr : socket;
}

bool Network::is_local(const std::string& ip) {
  const tcp::endpoint endpoint(asio::ip::make_address(ip), 0);
  tcp::socket socket(state_->io);
  std::error_code error;
  socket.open(endpoint.protocol(), error);
  if (!error) socket.bind(endpoint, error);
  return !error;
}

ResolvedHost resolve_host(const std::string& host) {
  asio::io_context io;
  std::error_code error;
  ResolvedHost resolved;
  constexpr auto kNoFlags = static_cast<tcp::resolver::flags>(0);
  for (const auto& entry : tcp::resolver(io).resolve(host, "", kNoFlags, error)) {
    const std::string ip = entry.endpoint().address().to_string();
    if (!std::ranges::contains(resolved.ips, ip)) resolved.ips.push_back(ip);
  }
  if (resolved.ips.empty()) resolved.error_message = error.message();
  resolved.temporary = error == asio::error::host_not_found_try_again;
  return resolved;
}

bool is_loopback(const std::string& ip) { return asio::ip::make_address(ip).is_loopback(); }

}  // namespace ckpt::doctor
