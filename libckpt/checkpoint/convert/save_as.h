#pragma once

#include <string>

#include "ckpt/distributed/coordinator.h"
#include "ckpt/planning/options.h"
#include "ckpt/state/state.h"
#include "ckpt/storage/storage.h"
#include "distributed/transport.h"

namespace ckpt {

/// The fields other than `transport` are those of SaveOptions.
struct FormatSaveOptions {
  std::string format = "ckpt";
  bool compress = false;
  NameFilter filter{};
  int64_t max_shard_bytes = 0;
  bool drop_tied = false;
  /// Lets several ranks write safetensors without a temporary checkpoint. May be null.
  Transport* transport = nullptr;
};

/// Applies `options.filter`, and saves in any format. Otherwise like save().
void save_in_format(State state, const Path& path, const FormatSaveOptions& options,
                    Coordinator& coordinator, Storage& storage = get_default_storage());

}  // namespace ckpt
