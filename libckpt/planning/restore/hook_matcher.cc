#include "planning/restore/hook_matcher.h"

#include "state/wrappers.h"

namespace ckpt {
namespace {

bool has_wrapper_levels(const Node& state_dict) {
  for (size_t i = 0; i < state_dict.children.size(); i += 2) {
    const std::string& key = state_dict.children[i].text;
    if (strip_wrappers(key) != key) return true;
  }
  return false;
}

}  // namespace

HookMatcher::HookMatcher(const Source& source, const State& state, const MatchOptions& options,
                         const std::set<std::string>& hook_inputs, Targets& targets,
                         NameRules& rules, Extractor& extractor, RestorePlan& plan)
    : source_(source),
      state_(state),
      options_(options),
      hook_inputs_(hook_inputs),
      targets_(targets),
      rules_(rules),
      extractor_(extractor),
      plan_(plan) {}

void HookMatcher::add_module(const std::string& name, std::span<const Child> entries) {
  const Node& state_dict = targets_.at(name).node->unwrap_objects();
  if (!has_attribute(state_dict, module_key::kHooks)) return;
  const LoadHooks& hooks = modules_.try_emplace(name, LoadHooks(state_dict)).first->second.hooks;
  for (const Child& entry : entries)
    targets_.at(entry.name).hook = hooks.find_kind(entry.key->text);
}

bool HookMatcher::bind_entry(const Node& saved, const std::string& saved_name,
                             const std::string& target_name) {
  const size_t slash = target_name.rfind('/');
  const auto found = modules_.find(slash == std::string::npos ? "" : target_name.substr(0, slash));
  if (found == modules_.end()) return false;
  auto& [module_name, module] = *found;
  Target& target = targets_.at(module_name);
  std::string key = to_dotted_name(target_name.substr(slash + 1));
  if (const std::string stripped_key = strip_wrappers(key);
      stripped_key != key && !has_wrapper_levels(target.node->unwrap_objects())) {
    key = stripped_key;
  }
  const bool is_subtree = saved.unwrap_objects().kind == Kind::kDict && !is_plain(saved) &&
                          !key.ends_with("_extra_state");
  if (is_subtree || module.hooks.find_kind(key) == HookKind::kNone) return false;
  module.has_unknown_entries = true;
  unknown_names_.insert(saved_name);
  const Node* value = hook_inputs_.contains(saved_name)
                          ? extractor_.unwrap(saved, saved_name, Extractor::Fallback::kRank0)
                          : nullptr;
  std::optional<Node> input = value != nullptr
                                  ? extractor_.extract(*value, saved_name, {.is_temporary = true})
                                  : std::nullopt;
  if (input) {
    target.additions.add(Node::string(key), std::move(*input));
    plan_.used.push_back(saved_name);
    plan_.report.restored.push_back(format_child_name(module_name, Node::string(key)));
  } else {
    plan_.hook_candidates.push_back(saved_name);
    plan_.report.unexpected.push_back(saved_name);
  }
  return true;
}

bool HookMatcher::choose_indirect_entries(const std::string& name, std::span<const Child> entries) {
  const auto found = modules_.find(name);
  if (found == modules_.end()) return true;
  const Target& target = targets_.at(name);
  bool has_saved_entry = found->second.has_unknown_entries || entries.empty();
  bool has_mismatch = !target.additions.children.empty() ||
                      has_attribute(target.node->unwrap_objects(), module_key::kValidateByLoading);
  std::vector<Target*> hooked;
  for (const Child& child : entries) {
    Target& entry = targets_.at(child.name);
    has_saved_entry |= entry.saved != nullptr;
    if (entry.hook == HookKind::kNone || entry.skipped || rules_.is_target_excluded(child.name))
      continue;
    if (entry.saved == nullptr && !rules_.is_target_included(child.name)) continue;
    hooked.push_back(&entry);
    if (entry.saved == nullptr) {
      has_mismatch |= !entry.is_filled_by_tie && !entry.node->is_object(tag::kUnsetBuffer);
    } else if (entry.type == Target::Type::kTensor) {
      entry.is_indirect = needs_conversion(entry, child.name);
      has_mismatch |= entry.is_indirect;
    }
  }
  const HookKind min_kind = has_mismatch ? HookKind::kObserver : HookKind::kTransform;
  for (Target* entry : hooked) {
    if (!has_saved_entry) entry->hook = HookKind::kNone;
    entry->is_indirect |= entry->hook >= min_kind;
  }
  found->second.validates_by_loading = has_mismatch;
  return has_saved_entry;
}

// Returns true if the saved value matches the target tensor only after the entry's hook converts
// it.
bool HookMatcher::needs_conversion(const Target& entry, const std::string& name) {
  const Tensor& tensor = state_.tensors[entry.node->number];
  const Node* saved = extractor_.unwrap(*entry.saved, name, entry.get_fallback(state_));
  if (saved == nullptr || !tensor.in_place || find_primary_key(*saved) != nullptr) return false;
  if (saved->kind != Kind::kTensor) return true;
  const TensorInfo& info = source_.tensor(saved->number);
  return info.shape != tensor.info.shape ||
         (entry.hook == HookKind::kTransform && info.dtype != tensor.info.dtype);
}

void HookMatcher::add_load_attributes(Node& update, const std::string& name,
                                      std::span<const Child> entries) {
  const auto found = modules_.find(name);
  if (found == modules_.end()) return;
  const Module& module = found->second;
  if (!module.validates_by_loading && module.hooks.get_max_kind() == HookKind::kUpgrade) return;
  Node absent = Node::list();
  for (const Child& entry : entries) {
    if (!targets_.at(entry.name).is_absent) continue;
    absent.children.push_back(*entry.key);
    plan_.report.restored.push_back(entry.name);
  }
  Node versions = versions_.extract(name);
  // DCP stores no versions, and its loader uses the target's. `rename` may move single entries to a
  // submodule that was not saved.
  if (versions.children.empty() ? source_.info().format == "dcp" : !options_.rename.empty()) {
    update.add(Node::attribute(module_key::kDefaultToTargetVersions), {});
  }
  if (module.validates_by_loading) update.add(Node::attribute(module_key::kValidateByLoading), {});
  update.add(Node::attribute(module_key::kMetadata), std::move(versions));
  update.add(Node::attribute(module_key::kAbsent), std::move(absent));
}

// Without `strict`, the hook may instead ignore both names.
bool HookMatcher::is_renamed(const std::string& saved_name, const std::string& target_name) const {
  const auto target = targets_.find(target_name);
  return options_.strict && target != targets_.end() && target->second.saved == nullptr &&
         target->second.hook != HookKind::kNone && unknown_names_.contains(saved_name);
}

bool HookMatcher::may_resize(const std::string& target_name) const {
  const auto target = targets_.find(target_name);
  return target != targets_.end() && target->second.hook == HookKind::kTransform;
}

}  // namespace ckpt
