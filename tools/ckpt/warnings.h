#pragma once

#include <string>
#include <vector>

#include "ckpt/state/source.h"

namespace ckpt::cli {

/// A property of a checkpoint that is likely to make resuming from it fail.
struct Warning {
  std::string code;  ///< "gpu_tags", "moment_device", "counter_device" or "wrapper_prefix".
  std::string text;
};

std::vector<Warning> find_warnings(Source& source);

}  // namespace ckpt::cli
