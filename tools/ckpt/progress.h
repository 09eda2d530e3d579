#pragma once

#include <chrono>
#include <string>

#include "ckpt/base/progress.h"

namespace ckpt::cli {

/// Shows the elapsed time and the completed bytes on standard error, if that is a terminal. The
/// destructor erases the line.
class Progress {
 public:
  explicit Progress(std::string activity);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  [[nodiscard]] ProgressCallback on_progress();

  /// Makes the callback throw after SIGINT or SIGTERM, so that an incomplete output is removed. The
  /// destructor then terminates the process with that signal.
  static void unwind_on_signals();

 private:
  std::string activity_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  int64_t completed_bytes_ = 0;
  bool is_shown_ = false;
};

}  // namespace ckpt::cli
