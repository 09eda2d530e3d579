#include "planning/restore/load_hooks.h"

#include <algorithm>

namespace ckpt {

LoadHooks::LoadHooks(const Node& state_dict) {
  const Node* hooks = state_dict.find(Node::attribute(module_key::kHooks));
  for (size_t i = 0; hooks != nullptr && i < hooks->children.size(); i += 2) {
    const auto kind = static_cast<HookKind>(hooks->children[i + 1].number);
    by_prefix_[hooks->children[i].text] = kind;
    max_kind_ = std::max(max_kind_, kind);
  }
}

HookKind LoadHooks::find_kind(std::string_view key) const {
  HookKind kind = HookKind::kNone;
  if (by_prefix_.empty()) return kind;
  size_t prefix_size = 0;
  do {
    const auto hook = by_prefix_.find(key.substr(0, prefix_size));
    if (hook != by_prefix_.end()) kind = std::max(kind, hook->second);
    prefix_size = key.find('.', prefix_size) + 1;
  } while (prefix_size != 0);
  return kind;
}

}  // namespace ckpt
