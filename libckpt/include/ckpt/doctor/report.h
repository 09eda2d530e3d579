#pragma once

#include <optional>
#include <string>
#include <vector>

namespace ckpt::doctor {

/// An error or a warning about a launch. Its strings are safe to print on a terminal.
struct Finding {
  std::string code;   ///< A stable name for the kind, such as "missing_ranks".
  std::string cause;  ///< What is wrong, with the numbers that were compared.
  std::string fix;    ///< The setting to change.
  bool fatal = true;  ///< False for a warning: the job can run.

  [[nodiscard]] std::string text() const { return cause + " " + fix; }
  bool operator==(const Finding&) const = default;
};

/// Informational output of a check.
struct Note {
  std::string check;
  std::string text;
};

struct Report {
  std::string launcher = "none";  ///< Or "torchrun", "srun", "mpirun", "variables" or "caller".
  std::string host{};
  int rank = 0;
  int world_size = 1;
  std::optional<int> gpu{};  ///< The ordinal of this rank's GPU.
  std::string job_gpus{};    ///< Describes the first few ranks' GPUs, if all ranks have one.
  std::vector<Finding> findings{};
  std::vector<Note> notes{};

  /// Whether no finding is fatal.
  [[nodiscard]] bool ok() const;

  /// Throws kLaunch with every fatal finding, if there is one.
  void require_ok() const;
};

}  // namespace ckpt::doctor
