// A run directory contains one checkpoint per step: step-100, step-200 and so on.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "ckpt/storage/storage.h"

namespace ckpt {

Path get_step_path(const Path& directory, int64_t step);

/// Returns the steps that have an entry of any type in `directory`, in ascending order. Returns
/// none if `directory` is not a directory.
std::vector<int64_t> list_step_entries(Storage& storage, const Path& directory);

/// Returns the steps that have a manifest, in ascending order.
std::vector<int64_t> list_saved_steps(Storage& storage, const Path& directory);

/// Maps each step that this process has read from one run to its SourceInfo::id.
using StepReads = std::map<int64_t, std::string>;

/// Records that this process has read the checkpoint `id` at `path`, if `path` names a step. A
/// Manager may then overwrite and delete that step and its predecessors. Thread-safe, as are the
/// next two functions.
void record_step_read(const Path& path, const std::string& id);

/// `directory` is a resolved path.
StepReads get_step_reads(const Path& directory);
void set_step_reads(const Path& directory, StepReads reads);

}  // namespace ckpt
