#pragma once

#include <string>

namespace ckpt {

/// Returns an ID that is equal for processes that share a kernel, and therefore a page cache,
/// regardless of their containers' host names.
std::string get_host_id();

/// Returns the host name of this machine or container.
std::string get_host_name();

}  // namespace ckpt
