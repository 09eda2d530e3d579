#pragma once

#include <memory>
#include <string>

#include "ckpt/distributed/coordinator.h"

namespace ckpt {

std::unique_ptr<Coordinator> make_store_coordinator(Group group, std::string operation);

}  // namespace ckpt
