#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ckpt/planning/options.h"

namespace CLI {
class App;
}

namespace ckpt::cli {

inline constexpr int kExitSuccess = 0;
inline constexpr int kExitCheckFailed = 1;  ///< Corruption, a difference or a failed launch check.
inline constexpr int kExitError = 2;

/// The parsed arguments of all commands except `doctor`.
struct Arguments {
  std::string path;
  std::string second_path;
  bool json = false;
  bool all = false;
  bool stats = false;
  std::optional<double> atol;
  std::optional<double> rtol;
  std::string to;
  std::string select;
  NameFilter filter;
  std::vector<std::string> rename;
  std::vector<std::string> rename_regex;
  bool drop_tied = false;
  bool no_config_files = false;
  std::string dtype;
  bool compress = false;
  int ranks = 0;
  std::optional<std::string> max_shard_size;
  bool force = false;
  std::vector<std::string> map;
};

/// Each of these runs one command and returns its exit status.
int run_inspect(const Arguments& arguments);
int run_verify(const Arguments& arguments);
int run_diff(const Arguments& arguments);
int run_convert(const Arguments& arguments);
int run_remap(const Arguments& arguments);

/// Adds the `doctor` subcommand, whose --json sets `json`. Returns the action to run after parsing.
std::function<int()> add_doctor_command(CLI::App& app, bool& json);

/// Runs `ckpt` and returns its exit status. `command_line` excludes the program name.
int run_command_line(std::vector<std::string> command_line);

}  // namespace ckpt::cli
