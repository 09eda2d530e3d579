#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace ckpt {

/// Expands a Slurm host list: "gpu[07-08],login" gives gpu07, gpu08 and login. Returns an empty
/// list if `list` is malformed or has more than 65,536 hosts.
std::vector<std::string> expand_host_list(std::string_view list);

}  // namespace ckpt
