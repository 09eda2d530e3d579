// Launch checks that run before a job creates its process group.
#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>

#include "ckpt/doctor/report.h"

namespace ckpt::doctor {

/// LIBCKPT_PREFLIGHT_TIMEOUT, or 60 seconds.
std::chrono::duration<double> get_default_timeout();

/// Throws kInvalid unless `timeout` is above 0 and at most a week.
void check_timeout(std::chrono::duration<double> timeout);

/// False if LIBCKPT_PREFLIGHT is 0.
bool preflight_enabled();

struct Options {
  /// The expected layout. Each value is checked only if it is set.
  std::optional<int> world_size{};
  std::optional<int> nodes{};
  std::optional<int> devices_per_node{};  ///< Ranks on each node.

  /// This rank's device: "cpu", "cuda" (the GPU of its local rank), "cuda:N", or "auto", which is
  /// "cuda" if a GPU is visible.
  std::string device = "auto";

  /// For a program that assigns ranks itself. If `rank` is set, `world_size` is required and the
  /// launcher's variables are ignored.
  std::optional<int> rank{};
  std::optional<int> local_rank{};

  /// Override MASTER_ADDR and MASTER_PORT.
  std::optional<std::string> address{};
  std::optional<int> port{};

  std::chrono::duration<double> timeout = get_default_timeout();
  std::function<void(const std::string&)> log{};  ///< Receives the missing ranks during waits.
  std::function<void()> interrupt{};              ///< Polled during waits; may throw.
};

/// Compares the launcher's variables with each other and with `options`. Does not block. Like the
/// functions below, throws kInvalid for invalid options.
Report check_variables(const Options& options);

/// Runs check_variables() and, if it passes, selects this rank's GPU and joins a rendezvous of all
/// ranks. Returns within a second of the timeout, with the same result on every rank that joined.
/// Does not initialize CUDA or bind the job's port.
Report check_launch(const Options& options);

/// Returns the likely cause of a stalled first collective in a launch that passed check_launch().
Finding diagnose_stall(const Report& report, std::chrono::duration<double> elapsed);

}  // namespace ckpt::doctor

namespace ckpt {

/// Runs check_launch() if preflight_enabled(). Logs warnings, by default to standard error, and
/// throws kLaunch for any other finding. Every rank must call it.
void preflight(const doctor::Options& options = {});

}  // namespace ckpt
