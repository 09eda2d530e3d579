#include "planning/restore/match_groups.h"

#include <algorithm>

#include "base/throw_error.h"
#include "planning/restore/optimizer_class.h"
#include "state/names.h"

namespace ckpt {
namespace {

namespace key = optimizer_key;

bool is_option(const Node& name) {
  return name.kind != Kind::kAttribute && name.text != key::kParams &&
         name.text != key::kParamNames;
}

}  // namespace

std::string get_parameter_name(const MatchContext& context, const OptimizerParameter& target) {
  const TensorNames& names = context.names[target.tensor];
  return names.full.empty() ? target.state_name : names.full[0];
}

GroupMatcher::GroupMatcher(const MatchContext& context, const Node& target,
                           const std::string& target_name, const Node& saved,
                           const std::string& saved_name, bool has_group_order)
    : context_(context),
      target_dict_(target),
      saved_dict_(saved),
      target_name_(target_name),
      saved_name_(saved_name),
      target_groups_name_(join(target_name, key::kGroups)),
      saved_groups_name_(join(saved_name, key::kGroups)),
      saved_groups_(context.extractor.unwrap(*saved.find(key::kGroups), target_groups_name_)),
      has_group_order_(has_group_order) {}

bool GroupMatcher::restores_options() const {
  return saved_groups_ != nullptr && !context_.rules.is_excluded(saved_groups_name_);
}

void GroupMatcher::find_groups_on_other_ranks(
    std::span<OptimizerParameter> saved_parameters) const {
  const Node& by_rank = *saved_dict_.find(key::kGroups);
  if (saved_groups_ == nullptr || by_rank.kind != Kind::kByRank) return;
  std::map<Node, OptimizerParameter*> ungrouped;
  for (OptimizerParameter& parameter : saved_parameters) {
    if (parameter.group == nullptr) ungrouped[*parameter.key] = &parameter;
  }
  for (int rank = 0; rank < context_.source.rank_count(by_rank) && !ungrouped.empty(); ++rank) {
    const Node* groups = context_.source.rank_value(by_rank, rank, saved_groups_name_);
    if (groups == nullptr) continue;
    for (const OptimizerParameter& other :
         OptimizerView(saved_dict_, saved_name_, groups).parameters) {
      if (other.group == nullptr) continue;
      if (auto found = ungrouped.extract(*other.key)) found.mapped()->group = other.group;
    }
  }
}

void GroupMatcher::add_pair(const OptimizerParameter& target, const OptimizerParameter& saved) {
  if (!pairs_.contains(target.group)) {
    const Node no_options = Node::dict();
    check_optimizer_class(
        target_name_,
        {saved_dict_, saved.group != nullptr ? *saved.group : no_options, saved.state},
        {target_dict_, *target.group, target.state});
  }
  pairs_[target.group].push_back({&target, saved.group});
}

void GroupMatcher::add_group_changes(Node& change) {
  const Node& target_groups = *target_dict_.find(key::kGroups);
  Node groups = Node::list();
  Node saved_indices = Node::list();
  for (const Node& group : target_groups.children) {
    groups.children.push_back(match_group(group, std::ssize(groups.children), saved_indices));
  }
  context_.plan.consumed.push_back(saved_groups_name_);
  const Node& counted =
      has_group_order_ && saved_groups_ != nullptr ? *saved_groups_ : target_groups;
  change.add(Node::string(key::kGroups), std::move(groups))
      .add(Node::string(optimizer_change_key::kSavedGroupIndices), std::move(saved_indices))
      .add(Node::string(optimizer_change_key::kSavedGroupCount),
           Node::integer(std::ssize(counted.children)));
}

// Returns the options that the group's parameters were saved with, and appends their group's index
// to `saved_indices`. A group without parameters is matched by `index`.
Node GroupMatcher::match_group(const Node& target_group, int64_t index, Node& saved_indices) {
  const Node* params = target_group.find(key::kParams);
  std::optional<Node> options;
  if (params != nullptr && params->children.empty() && restores_options() &&
      index < std::ssize(saved_groups_->children)) {
    options = extract_options(saved_groups_->children[index], target_group);
  }
  const std::vector<Pair>& pairs = pairs_[&target_group];
  const Node* last_group = nullptr;
  for (const auto& [target, saved_group] : pairs) {
    if (saved_group == last_group || saved_group == nullptr || !restores_options()) continue;
    last_group = saved_group;
    Node saved_options = extract_options(*saved_group, target_group);
    if (options && *options != saved_options) {
      throw_error(
          ErrorCode::kMismatch,
          "{} and {} share a group in {}, but were saved in groups with different options. Build "
          "the groups as they were saved, or pass {} to keep the target's options.",
          format_entry_name(get_parameter_name(context_, *pairs[0].target)),
          format_entry_name(get_parameter_name(context_, *target)), format_entry_name(target_name_),
          format_exclude_option({&saved_groups_name_, 1}));
    }
    options = std::move(saved_options);
  }
  saved_indices.children.push_back(options ? Node::integer(find_saved_index(last_group, index))
                                           : Node{});
  RestoreReport& report = context_.plan.report;
  (options ? report.restored : report.skipped)
      .push_back(join(target_groups_name_, std::to_string(index)));
  return options.value_or(Node::dict());
}

Node GroupMatcher::extract_options(const Node& saved_group, const Node& target_group) const {
  Node options = Node::dict();
  for (const Child& option : list_named_children(saved_group, target_groups_name_)) {
    if (option.key == nullptr || !is_option(*option.key)) continue;
    auto value = context_.extractor.extract(
        *option.value, option.name, {.hint = target_group.find(*option.key), .in_place = true});
    if (value) options.add(*option.key, std::move(*value));
  }
  return options;
}

// Returns `fallback` for a group that is not in this rank's list.
int64_t GroupMatcher::find_saved_index(const Node* saved_group, int64_t fallback) const {
  const std::vector<Node>& groups = saved_groups_->children;
  const auto found =
      std::ranges::find(groups, saved_group, [](const Node& group) { return &group; });
  return has_group_order_ && found != groups.end() ? found - groups.begin() : fallback;
}

}  // namespace ckpt
