#include "planning/restore/module_attributes.h"

#include "state/names.h"

namespace ckpt {

void ModuleAttribute::collect(const Node& saved_dict, const std::string& saved_name) {
  if (const Node* entries = saved_dict.find(key_)) pending_.emplace_back(entries, saved_name);
}

void ModuleAttribute::index_pending_dicts() {
  constexpr auto kFallback = Extractor::Fallback::kRank0;
  for (const auto& [attribute, name] : std::exchange(pending_, {})) {
    const Node* entries = extractor_.unwrap(*attribute, name, kFallback);
    if (entries == nullptr || entries->kind != Kind::kDict) continue;
    for (const Child& entry : list_named_children(*entries, name)) {
      const Node* value = extractor_.unwrap(*entry.value, entry.name, kFallback);
      if (value == nullptr || !is_plain(*value)) continue;
      const std::string prefix = entry.key->text.empty() ? join(name, "") : entry.name + '.';
      values_[to_dotted_name(rules_.apply_renames(prefix))] = value;
    }
  }
}

Node ModuleAttribute::extract(const std::string& module_name) {
  index_pending_dicts();
  const std::string prefix = to_dotted_name(join(module_name, ""));
  Node entries = Node::dict();
  for (auto entry = values_.lower_bound(prefix);
       entry != values_.end() && entry->first.starts_with(prefix); ++entry) {
    std::string_view key = std::string_view(entry->first).substr(prefix.size());
    if (!key.empty()) key.remove_suffix(1);
    entries.add(Node::string(key), *entry->second);
  }
  return entries;
}

bool ModuleAttribute::contains(const std::string& name) {
  index_pending_dicts();
  return !values_.empty() && values_.contains(to_dotted_name(name) + '.');
}

}  // namespace ckpt
