#pragma once

#include "formats/format.h"

namespace ckpt {

/// A directory with the weights and the other training state in separate files: Trainer's
/// checkpoint-N, Accelerate's save_state(), or DeepSpeed's save_checkpoint().
Format training_directory_format();

}  // namespace ckpt
