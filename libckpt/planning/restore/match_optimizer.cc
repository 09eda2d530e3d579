#include "planning/restore/match_optimizer.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "base/caller.h"
#include "base/strings.h"
#include "base/throw_error.h"
#include "planning/restore/match_groups.h"
#include "planning/restore/unannotated_optimizer.h"
#include "state/names.h"
#include "state/optimizer.h"

namespace ckpt {
namespace {

namespace key = optimizer_key;

namespace change_key = optimizer_change_key;

class OptimizerMatcher {
 public:
  OptimizerMatcher(const MatchContext& context, const Node& target, const std::string& name,
                   const Node& saved, const std::string& saved_name, bool has_group_order)
      : context_(context),
        target_dict_(target),
        saved_dict_(saved),
        name_(name),
        saved_name_(saved_name),
        target_(OptimizerView(target, name).parameters),
        saved_state_(context.extractor.unwrap(*saved.find(key::kState), join(name, key::kState))),
        groups_(context, target, name, saved, saved_name, has_group_order) {
    saved_ = OptimizerView(saved, saved_name, groups_.get_saved_groups(), saved_state_).parameters;
    groups_.find_groups_on_other_ranks(saved_);
    if (saved_state_ != nullptr)
      local_keys_ = context_.extractor.get_local_keys(*saved_state_, name);
    if (local_keys_) find_per_rank_names(context_.source.tree(), "");
    for (const OptimizerParameter& parameter : target_)
      context_.extractor.claim_tensor(parameter.tensor, -1);
    claimed_.resize(saved_.size());
    by_visible_name_.reserve(saved_.size());
    by_full_name_.reserve(saved_.size());
    is_unannotated_ = saved.find(Node::attribute(key::kParameters)) == nullptr;
    if (is_unannotated_)
      saved_indices_ = pair_unannotated_parameters(context_, name, target_, saved_);
    for (size_t i = 0; i < saved_.size(); ++i) {
      if (saved_[i].key->kind == Kind::kString) by_visible_name_[saved_[i].key->text] = i;
      const auto selected = context_.rules.apply_select(saved_[i].full_name);
      const bool has_full_name = !saved_[i].full_name.empty() && selected;
      if (has_full_name) by_full_name_[context_.rules.apply_renames(*selected)] = i;
      has_full_name_.push_back(has_full_name);
      excluded_.push_back(has_full_name && context_.rules.is_excluded(*selected));
    }
  }

  Node match_state_dict() {
    std::set<Node> remote_keys;
    if (const Node* keys = target_dict_.find(Node::attribute(key::kRemoteKeys))) {
      remote_keys.insert(keys->children.begin(), keys->children.end());
    }
    Node state = Node::dict();
    for (size_t i = 0; i < target_.size(); ++i) {
      const std::optional<size_t> saved_index = match_parameter(i);
      if (!saved_index) continue;
      groups_.add_pair(target_[i], saved_[*saved_index]);
      if (remote_keys.contains(*target_[i].key)) continue;
      if (is_skipped(saved_[*saved_index].state_name)) {
        context_.plan.report.skipped.push_back(saved_[*saved_index].state_name);
        continue;
      }
      if (std::optional<Node> value = extract_state(target_[i], saved_[*saved_index])) {
        state.add(*target_[i].key, std::move(*value));
      }
    }
    for (size_t i = 0; i < saved_.size(); ++i) {
      if (claimed_[i]) continue;
      (excluded_[i] || is_skipped(saved_[i].state_name) ? context_.plan.report.skipped
                                                        : context_.plan.report.unexpected)
          .push_back(saved_[i].state_name);
    }
    Node result = Node::dict();
    result.add(Node::string(key::kState), std::move(state));
    groups_.add_group_changes(result);
    if (saved_state_ != saved_dict_.find(key::kState)) {
      context_.plan.consumed.push_back(join(saved_name_, key::kState));
    }
    result.add(Node::string(change_key::kRequiredShapes), std::move(required_shapes_));
    result.add(Node::string(change_key::kGlobalState), extract_global_state());
    result.add(Node::string(change_key::kExtraEntries),
               extract_extra_entries(saved_dict_, saved_name_));
    return result;
  }

 private:
  [[nodiscard]] bool is_skipped(const std::string& saved_name) const {
    const bool is_included = context_.rules.is_included(saved_name);
    return context_.rules.is_excluded(saved_name) || !is_included;
  }

  void find_per_rank_names(const Node& node, const std::string& name) {
    if (node.kind == Kind::kByRank) per_rank_names_.insert(name);
    if (node.is_object(tag::kOptimizer) || is_plain(node)) return;
    for (const Child& child : list_named_children(node, name))
      find_per_rank_names(*child.value, child.name);
  }

  // Returns true if the parameter was per-rank, and only other ranks had optimizer state for it.
  [[nodiscard]] bool has_state_only_on_other_ranks(const OptimizerParameter& saved) const {
    if (!local_keys_ || local_keys_->contains(*saved.key)) return false;
    const std::string& name = saved.full_name;
    return per_rank_names_.contains(name) ||
           per_rank_names_.contains(name.substr(0, name.rfind('/')));
  }

  [[nodiscard]] std::optional<size_t> find_saved_index(size_t position) const {
    if (is_unannotated_) return saved_indices_[position];
    const OptimizerParameter& target = target_[position];
    const std::vector<std::string>& names = context_.names[target.tensor].full;
    for (const std::string& name : names) {
      if (const auto existing = by_full_name_.find(name); existing != by_full_name_.end()) {
        return existing->second;
      }
    }
    const Node visible =
        get_visible_name(target, context_.names[target.tensor], /*with_owner=*/false);
    if (visible.kind == Kind::kString) {
      const auto existing = by_visible_name_.find(visible.text);
      if (existing != by_visible_name_.end() &&
          (names.empty() || !has_full_name_[existing->second])) {
        return existing->second;
      }
    }
    // Matches by position only if one side has no name.
    if (target_.size() != saved_.size()) return std::nullopt;
    const bool both_named =
        names.empty()
            ? visible.kind == Kind::kString && saved_[position].key->kind == Kind::kString
            : has_full_name_[position] &&
                  !context_.hooks.is_renamed(
                      context_.rules.apply_select(saved_[position].full_name).value(), names[0]);
    return both_named ? std::nullopt : std::optional(position);
  }

  std::optional<size_t> match_parameter(size_t position) {
    const OptimizerParameter& target = target_[position];
    const std::optional<size_t> saved_index = find_saved_index(position);
    const auto excluded = [&](const std::string& name) {
      const auto saved = context_.state_dicts.by_target_name.find(name);
      return context_.rules.is_excluded(name) ||
             (saved != context_.state_dicts.by_target_name.end() &&
              context_.rules.is_excluded(saved->second.name));
    };
    const std::string name =
        saved_index ? ""
                    : format_child_name(join(name_, key::kState),
                                        get_visible_name(target, context_.names[target.tensor],
                                                         /*with_owner=*/false));
    if (saved_index && claimed_[*saved_index]) {
      throw_error(
          ErrorCode::kMismatch,
          "two target parameters match {}; one is {}. Add the modules that own them to the state.",
          format_entry_name(saved_[*saved_index].state_name),
          format_entry_name(get_parameter_name(context_, target)));
    }
    if (saved_index) {
      claimed_[*saved_index] = true;
      context_.plan.used.push_back(saved_[*saved_index].state_name);
    }
    if (std::ranges::any_of(context_.names[target.tensor].full, excluded) ||
        (!saved_index && (excluded(name) || !context_.rules.is_target_included(name))) ||
        (saved_index && excluded_[*saved_index])) {
      if (saved_index) context_.plan.report.skipped.push_back(saved_[*saved_index].state_name);
      return std::nullopt;
    }
    if (!saved_index) context_.plan.report.missing.push_back(name);
    return saved_index;
  }

  // Returns the saved shape if it conflicts with `shape`. An unannotated state dict records only
  // the shapes of its state tensors.
  [[nodiscard]] std::optional<Dims> find_shape_mismatch(const OptimizerParameter& saved,
                                                        const Node* state,
                                                        const Dims& shape) const {
    if (!saved.shape) return find_mismatched_state_shape(context_.source, state, shape);
    return saved.shape != shape ? saved.shape : std::nullopt;
  }

  std::optional<Node> extract_state(const OptimizerParameter& target,
                                    const OptimizerParameter& saved) {
    const Tensor& parameter = context_.target.tensors[target.tensor];
    const Node* state = saved.state != nullptr
                            ? context_.extractor.unwrap(*saved.state, saved.state_name)
                            : nullptr;
    // A lazy parameter has no shape yet.
    const auto shape =
        parameter.in_place ? find_shape_mismatch(saved, state, parameter.info.shape) : std::nullopt;
    if (shape && context_.hooks.may_resize(get_parameter_name(context_, target))) {
      Node extents = Node::list();
      for (const int64_t extent : *shape) extents.children.push_back(Node::integer(extent));
      required_shapes_.add(*target.key, std::move(extents));
    } else if (shape) {
      throw_error(
          ErrorCode::kMismatch,
          "{} was saved for a parameter of shape {}, but {} has shape {}. Pass {} to skip that "
          "parameter and its optimizer state.",
          format_entry_name(saved.state_name), format_shape(*shape),
          format_entry_name(get_parameter_name(context_, target)),
          format_shape(parameter.info.shape), format_option("exclude"));
    }
    if (saved.state == nullptr && saved_state_ != nullptr) return Node{};
    if (has_state_only_on_other_ranks(saved)) return Node{};
    if (state == nullptr) return report_absent(saved.state_name);
    if (state->kind != Kind::kDict) {
      return context_.extractor.extract(
          *state, saved.state_name,
          {.hint = target.state, .parameter = target.tensor, .in_place = true});
    }
    const Node* group =
        saved.group != nullptr && groups_.restores_options() ? saved.group : target.group;
    Node result = state->copy_without_children();
    result.children.reserve(state->children.size());
    std::vector<Child> entries = list_named_children(*state, saved.state_name);
    for (const Child& entry : entries) {
      const Node* hint = target.state != nullptr ? target.state->find(*entry.key) : nullptr;
      std::optional<Node> value = context_.extractor.extract(
          *entry.value, entry.name,
          {hint, target.tensor, is_host_only(entry, group), /*in_place=*/true});
      if (!value) return report_absent(saved.state_name);
      result.add(*entry.key, std::move(*value));
    }
    for (Child& entry : entries) context_.plan.report.restored.push_back(std::move(entry.name));
    return result;
  }

  std::nullopt_t report_absent(const std::string& name) {
    context_.extractor.report_absent(name);
    return std::nullopt;
  }

  [[nodiscard]] bool is_host_only(const Child& entry, const Node* group) const {
    if (is_host_counter(*entry.key, nullptr)) return is_host_counter(*entry.key, group);
    const Node& value = *entry.value;
    return value.kind == Kind::kTensor &&
           context_.source.tensor(value.number).role == Role::kHostOnly;
  }

  // See change_key::kGlobalState.
  Node extract_global_state() {
    if (saved_state_ == nullptr) return Node::dict();
    const std::string name = join(saved_name_, key::kState);
    Node entries = extract_extra_entries(*saved_state_, name);
    const std::vector<Node>& current = target_dict_.find(key::kState)->children;
    for (size_t i = 0; i < current.size(); i += 2) {
      if (current[i].kind == Kind::kString && saved_state_->find(current[i]) == nullptr &&
          !is_skipped(format_child_name(name, current[i]))) {
        entries.add(current[i], {});
      }
    }
    return entries;
  }

  // Returns the entries of `dict` other than the parameters' state and the groups.
  Node extract_extra_entries(const Node& dict, const std::string& saved_name) {
    std::vector<const Node*> handled = {saved_dict_.find(key::kState),
                                        saved_dict_.find(key::kGroups)};
    for (const OptimizerParameter& parameter : saved_) handled.push_back(parameter.state);
    std::ranges::sort(handled);
    Node entries = Node::dict();
    for (const Child& child : list_named_children(dict, saved_name)) {
      if (child.key == nullptr || std::ranges::binary_search(handled, child.value)) continue;
      std::optional<Node> value;
      if (!is_skipped(child.name)) {
        value = context_.extractor.extract(
            *child.value, child.name, {.hint = target_dict_.find(*child.key), .in_place = true});
      }
      (value ? context_.plan.report.restored : context_.plan.report.skipped).push_back(child.name);
      context_.plan.consumed.push_back(child.name);
      if (value) entries.add(*child.key, std::move(*value));
    }
    return entries;
  }

  const MatchContext& context_;
  const Node& target_dict_;
  const Node& saved_dict_;
  std::optional<std::set<Node>> local_keys_;
  std::set<std::string> per_rank_names_;
  const std::string& name_;
  const std::string& saved_name_;
  std::vector<OptimizerParameter> target_;
  std::vector<OptimizerParameter> saved_;
  const Node* saved_state_;
  GroupMatcher groups_;
  Node required_shapes_ = Node::dict();
  bool is_unannotated_ = false;
  std::vector<std::optional<size_t>> saved_indices_;  // By target parameter, if `is_unannotated_`.
  std::vector<bool> claimed_;
  std::vector<bool> has_full_name_;
  std::vector<bool> excluded_;
  std::unordered_map<std::string, size_t> by_full_name_;  // Keyed by name after renaming.
  std::unordered_map<std::string_view, size_t> by_visible_name_;
};

}  // namespace

Node match_optimizer(const MatchContext& context, const Node& target,
                     const std::string& target_name, const Node& saved,
                     const std::string& saved_name) {
  if (const std::optional<Node> nested = unflatten_optimizer(saved)) {
    context.plan.consumed.push_back(saved_name);  // The matcher reports under the nested names.
    return OptimizerMatcher(context, target, target_name, *nested, saved_name,
                            /*has_group_order=*/false)
        .match_state_dict();
  }
  if (!is_optimizer_dict(saved)) {
    throw_error(ErrorCode::kMismatch,
                "{} is an optimizer, but the saved value of that name is not.",
                format_entry_name(target_name));
  }
  return OptimizerMatcher(context, target, target_name, saved, saved_name, /*has_group_order=*/true)
      .match_state_dict();
}

}  // namespace ckpt
