#pragma once

#include "checkpoint/convert/save_as.h"

namespace ckpt {

/// Collective. Writes the annotated states of all ranks as safetensors files of `transaction`,
/// which is null except on rank 0; the caller commits it. Each rank writes an equal share of the
/// files of a directory output.
///
/// Returns false on all ranks, without writing, if a rank has no transport or if a tensor differs
/// between ranks.
bool try_export_safetensors(const State& state, const Path& path, const FormatSaveOptions& options,
                            WriteTransaction* transaction, Coordinator& coordinator,
                            Storage& storage);

}  // namespace ckpt
