#pragma once

#include <cstdint>
#include <filesystem>

namespace ckpt {

/// Returns the bytes that this process can still allocate without being killed or throttled: the
/// minimum over the machine and its cgroups (v1 or v2). The page cache counts as available.
int64_t get_available_memory(const std::filesystem::path& root = "/");

}  // namespace ckpt
