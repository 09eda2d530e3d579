// Groups ranks that read the same blocks. No I/O, and linear in the number of block sets.
#pragma once

#include <string>
#include <vector>

#include "base/peer_exchange.h"

namespace ckpt {

/// Returns the rings of each rank. Unless `forced`, a ring needs at least 64 MiB and ranks on more
/// than one host. Ranks on one host share its page cache instead.
std::vector<std::vector<Ring>> plan_rings(const std::vector<std::vector<BlockSet>>& block_sets,
                                          const std::vector<std::string>& hosts, bool forced);

}  // namespace ckpt
