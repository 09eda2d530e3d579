// The target tree is flattened into Targets by name. The saved tree is traversed, and each of its
// entries is bound to the Target of the same name. The changes are then built in target tree order.
#include "planning/restore/match.h"

#include <algorithm>
#include <unordered_map>

#include "base/caller.h"
#include "base/strings.h"
#include "base/throw_error.h"
#include "planning/restore/account.h"
#include "planning/restore/hook_matcher.h"
#include "planning/restore/match_optimizer.h"
#include "planning/restore/module_attributes.h"
#include "state/names.h"
#include "state/optimizer.h"
#include "state/training_directory.h"
#include "state/wrappers.h"

namespace ckpt {
namespace {

using Type = Target::Type;

bool is_container(const Node& node) { return node.kind == Kind::kDict || node.kind == Kind::kList; }

class Matcher {
 public:
  Matcher(Source& source, const State& state, const MatchOptions& options, int rank, int rank_count,
          const std::set<std::string>& hook_inputs)
      : source_(source),
        state_(state),
        options_(options),
        rank_(rank),
        names_(list_tensor_names(state)),
        rules_(options),
        extractor_(source, state, options, rank, rank_count, plan_),
        hooks_(source, state, options, hook_inputs, targets_, rules_, extractor_, plan_) {}

  RestorePlan match_tree() {
    targets_.reserve(state_.tensors.size());
    plan_.copies.reserve(state_.tensors.size());
    plan_.report.restored.reserve(state_.tensors.size());
    add_targets(state_.tree, "");
    const Node& root = find_selected(source_.tree(), "");
    // A training checkpoint may have more top-level entries than a user-built dict requests. This
    // does not apply to a module.
    top_level_is_optional_ = !root.is_object(tag::kModule) && state_.tree.kind == Kind::kDict &&
                             !has_attribute(state_.tree, module_key::kMetadata);
    state_dicts_ = match_state_dicts(source_, root, modules_, rules_);
    rules_.scan_saved_names(root, &source_, rank_);
    rules_.scan_target_names(state_.tree);
    bind_entry(root, "", nullptr);
    rules_.finish_saved_names();
    bind_ties();
    plan_.changes.tree = plan_change("", /*is_skipped=*/false).value_or(Node::dict(tag::kUpdate));
    check_shapes();
    rules_.check_all_used();
    check_saved_leaves(root, plan_, extractor_);
    return std::move(plan_);
  }

 private:
  void add_targets(const Node& wrapped, const std::string& name) {
    const Node* node = &wrapped;
    while (node->is_object(tag::kPerRank)) node = node->children.data();
    Target& target = targets_[name];
    target.node = node;
    if (node->kind == Kind::kTensor) target.type = Type::kTensor;
    if (node->is_object(tag::kModule)) modules_[name] = node;
    if (node->is_object(tag::kOptimizer)) target.type = Type::kOptimizer;
    if (node->is_object(tag::kModule) ||
        (is_container(*node) && (name.empty() || !is_plain(*node)))) {
      target.type = Type::kContainer;
      const std::vector<Child> children = list_named_children(node->unwrap_objects(), name);
      for (const Child& child : children) add_targets(*child.value, child.name);
      if (node->is_object(tag::kModule)) hooks_.add_module(name, children);
    }
  }

  const Node& find_selected(const Node& node, const std::string& name) {
    check_entry(node);
    if (rules_.apply_select(name)) return node;
    const Node* content = extractor_.unwrap(node, name);
    std::vector<std::string> choices;
    for (const Child& child :
         content != nullptr ? list_named_children(*content, name) : std::vector<Child>()) {
      if ((options_.select + '/').starts_with(child.name + '/')) {
        return find_selected(*child.value, child.name);
      }
      choices.push_back(child.name);
    }
    throw_error(ErrorCode::kMismatch,
                "cannot select {}: there is no such entry. The entries at that level are {}.",
                quote_string(options_.select), format_names(choices));
  }

  Target* find_target(const std::string& name) {
    const auto existing = targets_.find(name);
    return existing != targets_.end() ? &existing->second : nullptr;
  }

  // `parent` is the target dict to which this entry is added if it has no Target.
  void bind_entry(const Node& saved, const std::string& name, Target* parent,
                  const Node* key = nullptr) {
    const std::string target_name = rules_.apply_renames(name);
    Target* target = find_target(target_name);
    if (target == nullptr && state_dicts_.unused_members.contains(name)) {
      return plan_.report.skipped.push_back(name);
    }
    const bool is_included = rules_.is_included(name);
    // Only a container or an optimizer can be restored in part.
    const bool is_unit =
        target != nullptr && target->type != Type::kContainer && target->type != Type::kOptimizer;
    if (rules_.is_omitted(name) || (is_unit && !is_included)) {
      if (target != nullptr) target->skipped = true;
      return plan_.report.skipped.push_back(name);
    }
    if (target != nullptr && target->type != Type::kContainer) {
      if (target->saved != nullptr) {
        throw_error(ErrorCode::kMismatch, "rename maps both {} and {} to {}. Exclude one of them.",
                    format_entry_name(target->saved_name), format_entry_name(name),
                    format_entry_name(target_name));
      }
      target->saved = &saved;
      target->saved_name = name;
      // An optimizer lists the state of each parameter that it uses.
      if (target->type != Type::kOptimizer) plan_.used.push_back(name);
      return;
    }
    const bool has_rename_below = rules_.has_rename_below(name);
    if (target != nullptr || has_rename_below) {
      const Node* content = extractor_.unwrap(saved, name);
      if (content == nullptr) {
        if (target != nullptr) target->skipped = true;
        return plan_.report.skipped.push_back(name);
      }
      if (is_container(*content)) return bind_children(*content, name, target);
      if (const Node* members = get_named_members(*content);
          members != nullptr && !is_plain(*members)) {
        return bind_children(*members, name, target);
      }
    }
    if (top_level_is_optional_ &&
        !targets_.contains(target_name.substr(0, target_name.find('/')))) {
      return plan_.report.skipped.push_back(name);
    }
    if (parent != nullptr && key != nullptr && target == nullptr && is_included &&
        is_plain_for_rank(saved, name)) {
      parent->additions.add(*key, extractor_.extract(saved, name, {}).value());
      plan_.used.push_back(name);
      return plan_.report.restored.push_back(name);
    }
    if (target == nullptr && is_included && hooks_.bind_entry(saved, name, target_name)) return;
    if (is_container(saved.unwrap_objects()) && !is_plain(saved)) {
      return bind_children(saved.unwrap_objects(), name, nullptr);
    }
    (is_included ? plan_.report.unexpected : plan_.report.skipped).push_back(name);
  }

  // A file may store a tied tensor under only one of its names, as Hugging Face files do.
  void bind_ties() {
    std::vector<bool> bound(state_.tensors.size());
    for (const auto& [name, target] : targets_) {
      if (target.type == Type::kTensor && target.saved != nullptr &&
          !rules_.is_target_excluded(name) && state_.tensors[target.node->number].in_place) {
        bound[target.node->number] = true;
        const Node& saved = target.saved->unwrap_objects();
        extractor_.claim_tensor(target.node->number,
                                saved.kind == Kind::kTensor ? saved.number : -1);
      }
    }
    for (auto& [name, target] : targets_) {
      if (target.type != Type::kTensor) continue;
      target.is_filled_by_tie = bound[target.node->number];
      extractor_.claim_tensor(target.node->number, -1);
    }
  }

  bool is_plain_for_rank(const Node& saved, const std::string& name) {
    const Node* value = saved.kind == Kind::kByRank ? extractor_.unwrap(saved, name) : &saved;
    return value != nullptr && is_plain(*value);
  }

  void bind_children(const Node& saved, const std::string& name, Target* target) {
    if (target != nullptr) target->saved = &saved;
    hooks_.collect_versions(saved, name);
    unset_buffers_.collect(saved, name);
    const bool can_grow = target != nullptr && target->node->kind == Kind::kDict && !name.empty();
    const std::optional<std::set<Node>> local_keys = extractor_.get_local_keys(saved, name);
    for (const Child& child : list_named_children(saved, name)) {
      const bool is_local = !local_keys || local_keys->contains(*child.key);
      bind_entry(*child.value, child.name, can_grow && is_local ? target : nullptr, child.key);
    }
  }

  // Returns the change for the target entry `name`, or nullopt if it is unchanged or filled in
  // place. If `is_skipped`, it or an ancestor was skipped intentionally, so it is not reported as
  // missing.
  std::optional<Node> plan_change(const std::string& name, bool is_skipped) {
    Target& target = targets_.at(name);
    if (rules_.is_target_excluded(name)) return report_skipped(name);
    is_skipped = is_skipped || target.skipped;
    if (target.type == Type::kContainer) return plan_container(target, name, is_skipped);
    if (target.saved == nullptr && (is_skipped || target.node->is_object(tag::kUnsetBuffer))) {
      return std::nullopt;
    }
    const size_t reported_count = count_reported_names();
    std::optional<Node> value =
        target.saved != nullptr ? plan_leaf(target, name) : plan_unsaved_leaf(target, name);
    if (count_reported_names() == reported_count && !target.is_absent) throw_unaccounted(name);
    return value;
  }

  [[nodiscard]] size_t count_reported_names() const {
    const RestoreReport& report = plan_.report;
    return report.restored.size() + report.missing.size() + report.skipped.size();
  }

  std::optional<Node> plan_unsaved_leaf(Target& target, const std::string& name) {
    if (rules_.is_excluded(name) || !rules_.is_target_included(name)) return report_skipped(name);
    if (target.is_filled_by_tie || unset_buffers_.contains(name)) {
      plan_.report.restored.push_back(name);
      return target.is_filled_by_tie ? std::nullopt : std::optional(Node{});
    }
    target.is_absent = target.hook != HookKind::kNone;
    if (!target.is_absent) plan_.report.missing.push_back(name);
    return std::nullopt;
  }

  std::optional<Node> plan_leaf(const Target& target, const std::string& name) {
    const Node* saved = extractor_.unwrap(*target.saved, name, target.get_fallback(state_));
    if (saved == nullptr) {
      plan_.consumed.push_back(target.saved_name);
      extractor_.report_absent(name);
      return std::nullopt;
    }
    if (target.type == Type::kOptimizer) {
      return match_optimizer(
          {source_, state_, names_, state_dicts_, rules_, extractor_, plan_, hooks_},
          target.node->unwrap_objects(), name, *saved, target.saved_name);
    }
    std::optional<Node> value;
    if (target.type == Type::kTensor && find_primary_key(*saved) != nullptr) {
      value = extract_subclass(target, *saved, name);
      if (!value) return report_skipped(name);
    } else if (target.type != Type::kTensor || !plan_copy(target, *saved, name)) {
      value = extractor_.extract(*saved, name,
                                 {.hint = target.node, .is_temporary = target.is_indirect});
      // Only a dict can be updated partially.
      if (!value || (value->kind == Kind::kDict && value->text == tag::kUpdate &&
                     target.node->kind != Kind::kDict)) {
        return report_skipped(name);
      }
    }
    plan_.report.restored.push_back(name);
    return value;
  }

  // Returns the saved dict, in which the primary inner tensor is None if it is filled in place.
  std::optional<Node> extract_subclass(const Target& target, Node saved, const std::string& name) {
    const Node key = *find_primary_key(saved);
    Node* primary = saved.find(key);
    if (primary != nullptr && plan_copy(target, *primary, name)) *primary = Node{};
    const Node hints = Node::dict().add(key, *target.node);
    return extractor_.extract(saved, name, {&hints});
  }

  std::nullopt_t report_skipped(const std::string& name) {
    plan_.report.skipped.push_back(name);
    return std::nullopt;
  }

  std::optional<Node> plan_container(Target& target, const std::string& name, bool is_skipped) {
    const size_t restored = plan_.report.restored.size();
    const size_t missing = plan_.report.missing.size();
    const std::vector<Child> children = list_named_children(target.node->unwrap_objects(), name);
    const bool has_saved_entry = hooks_.choose_indirect_entries(name, children);
    Node update = std::move(target.additions);
    const bool has_additions = !update.children.empty();
    update.text = tag::kUpdate;
    for (const Child& child : children) {
      if (auto value = plan_change(child.name, is_skipped))
        update.add(child.subscript(), std::move(*value));
    }
    check_shapes();
    if (target.node->is_object(tag::kModule) && target.saved != nullptr && !has_additions &&
        plan_.report.restored.size() == restored && plan_.report.missing.size() > missing) {
      std::vector<std::string> saved;
      std::string hint = format_option("select") + " or " + format_option("rename");
      for (const Child& child : list_named_children(*target.saved, name)) {
        saved.push_back(child.name);
        if (child.value->is_object(tag::kModule) || is_state_dict_of(*child.value, target))
          hint = format_option("select", quote_string(child.name), quote_string(child.name));
      }
      throw_error(
          ErrorCode::kMismatch,
          "no name in {} matches. The target names are {}, and the saved names are {}. Pass {} to "
          "match them.",
          format_entry_name(name), format_names(std::span(plan_.report.missing).subspan(missing)),
          format_names(saved), hint);
    }
    if (!has_saved_entry && update.children.empty()) return std::nullopt;
    hooks_.add_load_attributes(update, name, children);
    return update;
  }

  // Returns true if `saved` contains the first entry of the target `module`, ignoring wrapper
  // levels.
  static bool is_state_dict_of(const Node& saved, const Target& module) {
    const std::string first = strip_wrappers(module.node->unwrap_objects().children.at(0).text);
    for (size_t i = 0; saved.kind == Kind::kDict && i < saved.children.size(); i += 2) {
      if (strip_wrappers(saved.children[i].text) == first) return true;
    }
    return false;
  }

  // Called after each container, so that one error lists all tensors of a replaced layer.
  void check_shapes() const {
    if (mismatched_names_.empty()) return;
    throw_error(ErrorCode::kMismatch, "{}. To skip the tensors whose shapes differ, pass {}.",
                first_shape_mismatch_, format_exclude_option(mismatched_names_));
  }

  // Plans an in-place copy into a target tensor. Returns false if the tensor must be replaced
  // instead.
  bool plan_copy(const Target& target, const Node& saved, const std::string& name) {
    const Tensor& tensor = state_.tensors[target.node->number];
    if (saved.kind != Kind::kTensor) {
      if (!tensor.in_place || target.is_indirect) return false;
      throw_error(ErrorCode::kMismatch, "{} is a tensor, but the saved value of that name is not.",
                  format_entry_name(name));
    }
    if (tensor.info.device() == Device::meta()) {
      throw_error(
          ErrorCode::kMismatch,
          "{} is on the meta device, and has no memory to restore into. Call to_empty() first.",
          format_entry_name(name));
    }
    if (!tensor.in_place) return false;
    const TensorInfo& info = source_.tensor(saved.number);
    if (info.shape != tensor.info.shape) {
      // load_state_dict() accepts a vector of one element for a scalar.
      if (target.is_indirect || (tensor.info.role != Role::kPlain && tensor.info.shape.empty() &&
                                 info.shape == Dims{1} && names_[target.node->number].in_module)) {
        return false;
      }
      if (mismatched_names_.empty()) {
        first_shape_mismatch_ = fmt::format(
            "{} was saved with shape {}, but the target has shape {}", format_entry_name(name),
            format_shape(info.shape), format_shape(tensor.info.shape));
      }
      mismatched_names_.push_back(target.saved_name);
      return true;
    }
    if (info.dtype != tensor.info.dtype && !options_.cast && !target.is_indirect) {
      throw_error(ErrorCode::kMismatch,
                  "{} was saved as {}, but the target is {}. To convert, pass {}.",
                  format_entry_name(name), escape_string(info.dtype.name), tensor.info.dtype.name,
                  format_option("cast", "True", "true"));
    }
    const TensorCopy copy{saved.number, target.node->number, name};
    if (const auto [existing, inserted] = copies_by_target_.try_emplace(copy.target, copy);
        inserted) {
      const bool is_cast = info.dtype != tensor.info.dtype;
      (target.is_indirect ? plan_.indirect_copies
       : is_cast          ? plan_.casts
                          : plan_.copies)
          .push_back(copy);
    } else if (existing->second.saved != copy.saved) {
      plan_.must_be_equal.emplace_back(existing->second, copy);
    }
    return !target.is_indirect;
  }

  Source& source_;
  const State& state_;
  const MatchOptions& options_;
  int rank_;
  std::vector<TensorNames> names_;
  NameRules rules_;
  RestorePlan plan_;
  Extractor extractor_;
  Targets targets_;
  HookMatcher hooks_;
  TargetModules modules_;
  ModuleAttribute unset_buffers_{module_key::kUnsetBuffers, rules_, extractor_};
  StateDicts state_dicts_;
  std::unordered_map<TensorId, TensorCopy> copies_by_target_;
  bool top_level_is_optional_ = false;
  std::vector<std::string> mismatched_names_;
  std::string first_shape_mismatch_;
};

// Returns `options`, with the weights selected if `source` is a training directory and `target` is
// a module or a flat dict of weights.
MatchOptions select_weights(const Source& source, const Node& target, MatchOptions options) {
  if (!options.select.empty() || !is_training_format(source.info().format)) return options;
  const Node& saved = source.tree();
  const auto starts_with_entry = [&](const std::string& name) {
    return name.contains('/') && saved.find(name.substr(0, name.find('/'))) != nullptr;
  };
  bool is_weights = target.is_object(tag::kModule);
  for (size_t i = 0; target.kind == Kind::kDict && i < target.children.size(); i += 2) {
    if (saved.find(target.children[i]) != nullptr) return options;
    is_weights = is_weights || target.children[i + 1].kind == Kind::kTensor;
  }
  if (is_weights && std::ranges::none_of(options.rename, [&](const auto& rule) {
        return starts_with_entry(rule.first);
      })) {
    options.select = saved.find(training_key::kSavedModel) != nullptr ? training_key::kSavedModel
                                                                      : training_key::kModel;
  }
  return options;
}

}  // namespace

RestorePlan plan_restore(Source& source, const State& state, const MatchOptions& options, int rank,
                         int rank_count, const std::set<std::string>& hook_inputs) {
  const MatchOptions effective_options = select_weights(source, state.tree, options);
  return Matcher(source, state, effective_options, rank, rank_count, hook_inputs).match_tree();
}

}  // namespace ckpt
