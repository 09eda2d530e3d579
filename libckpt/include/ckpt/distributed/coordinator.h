#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "ckpt/base/error.h"
#include "ckpt/base/progress.h"
#include "ckpt/base/timeout.h"
#include "ckpt/distributed/store.h"

namespace ckpt {

/// Runs the message rounds of one collective operation. The outcome is the same on all ranks:
/// finish(), or the Error of the first rank that failed. Every wait has a deadline. Not
/// thread-safe.
class Coordinator {
 public:
  /// Maps the messages of all ranks to one reply per rank, or to a single reply for all.
  using Decide = std::function<std::vector<std::string>(std::vector<std::string> messages)>;

  virtual ~Coordinator() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;
  [[nodiscard]] virtual std::chrono::duration<double> timeout() const = 0;

  /// Sends `message` to rank 0, which runs `decide`, and returns this rank's reply. The first round
  /// also checks that all ranks are in the same operation.
  virtual std::string exchange(std::string message, const Decide& decide) = 0;

  /// Called by rank 0, inside `decide`, before an irreversible step. Throws if the operation was
  /// aborted; once it returns, no other rank can abort it.
  virtual void claim_outcome() = 0;

  /// The ProgressCallback for local work: sends a heartbeat, and throws if another rank failed.
  virtual void on_progress(int64_t byte_count) = 0;

  /// Ends the operation with `error` on all ranks, unless it has ended already.
  virtual void fail(const Error& error) noexcept = 0;

  /// Writes a warning to the group's log.
  virtual void log(const std::string& message) = 0;

  /// Ends the operation after its last round.
  virtual void finish() = 0;

  /// A round with empty messages.
  void barrier() {
    exchange({}, [](const auto&) { return std::vector<std::string>(1); });
  }

  /// Runs this rank's `work`. If that throws, the operation fails on all ranks.
  template <class Work>
  auto run_or_abort(const Work& work) {
    try {
      return work();
    } catch (const Error& error) {
      fail(error);
      throw;
    } catch (const std::exception& error) {
      fail({ErrorCode::kInterrupted, error.what()});
      throw;
    }
  }

  [[nodiscard]] ProgressCallback make_progress_callback() {
    return [this](int64_t byte_count) { on_progress(byte_count); };
  }
};

/// Writes a line to standard error.
void log_to_stderr(const std::string& line);

struct Group {
  Store* store = nullptr;  ///< Must outlive the coordinator. May be null if `size` is 1.
  int rank = 0;
  int size = 1;
  /// The maximum wait for a rank that has not joined or makes no progress.
  Seconds timeout = get_default_timeout();
  Seconds log_interval{60};
  std::function<void(const std::string&)> log = log_to_stderr;  ///< For warnings.
  std::function<void()> interrupt{};    ///< Polled during waits and work; may throw.
  std::shared_ptr<const void> owner{};  ///< Kept alive for as long as `store` is in use.
};

/// Starts this rank's next operation in `group`. `operation` is a description such as `save of
/// "/runs/a"`, and must be the same on all ranks.
std::unique_ptr<Coordinator> create_coordinator(Group group, std::string operation);

}  // namespace ckpt
