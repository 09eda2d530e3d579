#include "base/subprocess.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <system_error>
#include <thread>
#include <utility>

#include "base/throw_error.h"

namespace ckpt {
namespace {

constexpr size_t kMaxCommandOutputBytes = size_t{1} << 20;

[[noreturn]] void throw_spawn_error(std::string_view name, int error_number) {
  throw_error(ErrorCode::kIo, "cannot start {}: {}.", name,
              std::generic_category().message(error_number));
}

// Calls `transfer`, which is send() or recv(), until `size` bytes are done. False on EOF or error.
bool transfer_exactly(auto transfer, int socket, auto* data, size_t size) {
  while (size > 0) {
    const ssize_t count = TEMP_FAILURE_RETRY(transfer(socket, data, size, MSG_NOSIGNAL));
    if (count <= 0) return false;
    data += count;
    size -= static_cast<size_t>(count);
  }
  return true;
}

}  // namespace

// A message is its size as a size_t, followed by its bytes.
void Subprocess::Channel::send(std::string_view message) const {
  const size_t size = message.size();
  if (transfer_exactly(::send, socket, reinterpret_cast<const char*>(&size), sizeof size)) {
    transfer_exactly(::send, socket, message.data(), size);
  }
}

std::string Subprocess::Channel::receive() const {
  size_t size = 0;
  if (!transfer_exactly(::recv, socket, reinterpret_cast<char*>(&size), sizeof size)) return {};
  std::string message(size, '\0');
  return transfer_exactly(::recv, socket, message.data(), size) ? message : std::string();
}

Subprocess::Subprocess(const std::function<void(const Channel&)>& body,
                       std::function<void()> interrupt)
    : interrupt_(std::move(interrupt)) {
  std::array sockets{-1, -1};
  const pid_t parent_pid = getpid();
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets.data()) == 0) pid_ = fork();
  if (pid_ < 0) {
    const int error_number = errno;
    for (const int socket : sockets) close(socket);
    throw_spawn_error("a child process", error_number);
  }
  if (pid_ > 0) {
    close(sockets[1]);
    descriptor_ = sockets[0];
    return;
  }
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent_pid) _exit(1);
  // If the parent has closed its standard streams, the socket may have one of their numbers.
  const Channel channel{sockets[1] > STDERR_FILENO
                            ? sockets[1]
                            : fcntl(sockets[1], F_DUPFD_CLOEXEC, STDERR_FILENO + 1)};
  for (const int socket : sockets) {
    if (socket != channel.socket) close(socket);
  }
  dup2(STDERR_FILENO, STDOUT_FILENO);
  try {
    body(channel);
  } catch (...) {  // An exception must not unwind into the copy of the parent's stack.
    _exit(1);
  }
  _exit(0);
}

Subprocess::~Subprocess() {
  close(descriptor_);
  if (try_reap()) return;
  kill(pid_, SIGKILL);
  // The wait is bounded because a process blocked in a driver dies only when that call returns.
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  while (!try_reap() && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

// Returns has_exited(). If the program ignores SIGCHLD, waitpid() fails once the child has exited.
bool Subprocess::try_reap() {
  if (pid_ > 0 && waitpid(pid_, &wait_status_, WNOHANG) != 0) pid_ = -1;
  return has_exited();
}

// Appends at least one byte to `buffer_`. Returns false at `deadline`, or if the child has exited
// and all its output has been read. EOF cannot signal the exit: a process forked by another thread
// may hold a copy of the child's descriptor.
bool Subprocess::read_more(Deadline deadline) {
  constexpr int kPollMilliseconds = 20;
  while (true) {
    const bool exited = try_reap();
    pollfd request{descriptor_, POLLIN, 0};
    if (poll(&request, 1, exited ? 0 : kPollMilliseconds) > 0) {
      std::array<char, 16384> chunk;
      if (const ssize_t count = read(descriptor_, chunk.data(), chunk.size()); count > 0) {
        buffer_.append(chunk.data(), static_cast<size_t>(count));
        return true;
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(1));  // EOF precedes the exit.
    }
    if (interrupt_) interrupt_();
    if (exited || std::chrono::steady_clock::now() >= deadline) return false;
  }
}

std::optional<std::string> Subprocess::receive(Deadline deadline) {
  size_t size = 0;
  while (buffer_.size() < sizeof size) {
    if (!read_more(deadline)) return std::nullopt;
  }
  std::memcpy(&size, buffer_.data(), sizeof size);
  while (buffer_.size() - sizeof size < size) {
    if (!read_more(deadline)) return std::nullopt;
  }
  std::string message = buffer_.substr(sizeof size, size);
  buffer_.erase(0, sizeof size + size);
  return message;
}

std::string Subprocess::format_exit_status() const {
  return WIFSIGNALED(wait_status_) ? strsignal(WTERMSIG(wait_status_))
                                   : fmt::format("exit status {}", WEXITSTATUS(wait_status_));
}

// Uses posix_spawn(), which unlike fork() does not copy the page tables of a large process.
std::string run_shell_command(const std::string& command, std::string_view name,
                              std::chrono::duration<double> timeout) {
  const Subprocess::Deadline deadline = std::chrono::steady_clock::now() + timeout;
  std::array pipe_ends{-1, -1};
  if (pipe2(pipe_ends.data(), O_CLOEXEC) != 0) throw_spawn_error(name, errno);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, pipe_ends[1], STDOUT_FILENO);
  const std::array<const char*, 4> arguments{"sh", "-c", command.c_str(), nullptr};
  pid_t pid = -1;
  const int error_number = posix_spawn(&pid, "/bin/sh", &actions, nullptr,
                                       const_cast<char* const*>(arguments.data()), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(pipe_ends[1]);
  Subprocess shell(error_number == 0 ? pid : -1, pipe_ends[0]);
  if (error_number != 0) throw_spawn_error(name, error_number);

  while (shell.read_more(deadline) && std::chrono::steady_clock::now() < deadline) {
    if (shell.buffer_.size() > kMaxCommandOutputBytes) {
      throw_error(ErrorCode::kIo, "{} printed more than {} bytes.", name, kMaxCommandOutputBytes);
    }
  }
  if (std::chrono::steady_clock::now() >= deadline) {
    throw_error(ErrorCode::kTimeout, "{} did not finish within {:g} s.", name, timeout.count());
  }
  if (shell.wait_status_ != 0) {
    throw_error(ErrorCode::kIo, "{} failed ({}).", name, shell.format_exit_status());
  }
  return std::move(shell.buffer_);
}

}  // namespace ckpt
