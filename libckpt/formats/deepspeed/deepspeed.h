// Reads the directory that DeepSpeed's save_checkpoint() writes for one tag.
#pragma once

#include <string>
#include <vector>

#include "formats/composed_source.h"

namespace ckpt {

struct DeepSpeedState {
  /// "model", "optim" and "sched" where present, and the other saved values under their own keys.
  Node entries = Node::dict();
  int rank_count = 1;
};

/// Whether `name` is that of a model or optimizer file of any DeepSpeed layout.
bool is_deepspeed_file_name(const std::string& name);

/// Adds the directory's files and tensors to `source`. Throws kDamaged if a rank's file is missing
/// or does not match the others, and kInvalid, naming the layout, for one that is not supported.
DeepSpeedState read_deepspeed(ComposedSource& source, const PathProbe& directory);

/// Throws kInvalid if `source` is one rank's ZeRO-3 model file, whose parameters are empty.
void reject_zero3_model_file(const Source& source);

}  // namespace ckpt
