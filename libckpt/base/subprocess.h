// Child processes: for code that may hang or crash, and for external commands.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace ckpt {

/// Runs `command` with /bin/sh and returns its standard output. The command inherits the
/// environment, standard input and standard error. Throws kTimeout after `timeout`, having killed
/// the shell, and kIo if it exits with a nonzero status or prints more than 1 MiB. Errors call the
/// command `name`, because its text and its output may contain secrets.
std::string run_shell_command(const std::string& command, std::string_view name,
                              std::chrono::duration<double> timeout);

/// A forked child that exchanges messages with this process. The child is killed when this object
/// is destroyed, and when the thread that created it exits. Not thread-safe.
class Subprocess {
 public:
  using Deadline =
      std::chrono::time_point<std::chrono::steady_clock, std::chrono::duration<double>>;

  /// The child's end of the connection. Its calls block.
  struct Channel {
    int socket;

    void send(std::string_view message) const;
    /// Returns an empty string if the connection is closed.
    [[nodiscard]] std::string receive() const;
  };

  /// Runs `body` in the child, with standard output redirected to standard error. The child exits
  /// when `body` returns or throws. `interrupt` is optional, is polled by receive(), and may throw.
  /// Throws kIo if fork() fails.
  explicit Subprocess(const std::function<void(const Channel&)>& body,
                      std::function<void()> interrupt = {});
  Subprocess(const Subprocess&) = delete;
  Subprocess& operator=(const Subprocess&) = delete;
  ~Subprocess();

  void send(std::string_view message) const { Channel{descriptor_}.send(message); }

  /// Returns the next message, or nullopt at `deadline` or if the child exited without sending one.
  std::optional<std::string> receive(Deadline deadline = Deadline::max());

  /// Whether receive() has observed the child's exit.
  [[nodiscard]] bool has_exited() const { return pid_ < 0; }

  /// "exit status 1" or "Segmentation fault". Requires has_exited().
  [[nodiscard]] std::string format_exit_status() const;

 private:
  friend std::string run_shell_command(const std::string&, std::string_view,
                                       std::chrono::duration<double>);

  Subprocess(pid_t pid, int descriptor) : pid_(pid), descriptor_(descriptor) {}

  bool try_reap();
  bool read_more(Deadline deadline);

  std::function<void()> interrupt_;
  pid_t pid_ = -1;
  int descriptor_ = -1;
  int wait_status_ = 0;
  std::string buffer_;  // Bytes read from `descriptor_` and not yet returned.
};

}  // namespace ckpt
