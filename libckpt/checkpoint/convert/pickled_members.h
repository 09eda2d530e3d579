#pragma once

#include <string>
#include <vector>

#include "ckpt/state/node.h"

namespace ckpt {

/// Returns the pickle of `object` without references to the members for which `drop` is set at the
/// value's index. Each reference is replaced by another name of the same tensor, or by None. `name`
/// is used in error messages.
std::string remove_pickled_members(const Node& object, const std::vector<bool>& drop,
                                   const std::string& name);

}  // namespace ckpt
