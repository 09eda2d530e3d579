#include "planning/restore/extractor.h"

#include <algorithm>
#include <unordered_map>

#include "base/caller.h"
#include "base/throw_error.h"
#include "planning/restore/name_rules.h"
#include "state/large_trees.h"
#include "state/names.h"
#include "state/training_directory.h"

namespace ckpt {
namespace {

// A nested object would otherwise be replaced with its state dict.
void check_has_target_object(const Node& saved, const Node* hint, const std::string& name) {
  const bool is_object = saved.is_object(tag::kStateful) || saved.is_object(tag::kModule) ||
                         saved.is_object(tag::kOptimizer);
  if (!is_object || (hint != nullptr && hint->kind != Kind::kNone)) return;
  throw_error(
      ErrorCode::kMismatch,
      "{} was saved from an object with a state dict, but the target has no object there to load "
      "it into. Create that object before the restore.",
      format_entry_name(name));
}

}  // namespace

Extractor::Extractor(Source& source, const State& state, const MatchOptions& options, int rank,
                     int rank_count, RestorePlan& plan)
    : source_(source),
      state_(state),
      options_(options),
      rank_(rank),
      rank_count_(rank_count),
      plan_(plan),
      is_sharded_job_(std::ranges::any_of(state.tensors, &Tensor::sharded)),
      claims_(state.tensors.size()),
      allocation_indices_(state.tensors.size()) {
  for (const Tensor& tensor : state.tensors) {
    const Device device = tensor.info.device();
    if (device.is_gpu() && !std::ranges::contains(gpus_, device)) gpus_.push_back(device);
  }
  const auto is_parameter = [](const Tensor& t) { return t.info.role == Role::kParameter; };
  if (gpus_.empty() && std::ranges::none_of(state.tensors, is_parameter)) {
    gpus_.push_back(options.local_device);
  }
}

const Node* Extractor::unwrap(const Node& saved, const std::string& name, Fallback fallback) {
  const Node& node = saved.unwrap_objects();
  check_entry(node);
  if (node.kind != Kind::kByRank) return &node;
  bool use_first_value = false;
  if (const int saved_rank_count = source_.rank_count(node); saved_rank_count != rank_count_) {
    const auto rule = std::ranges::find_if(
        options_.per_rank, [&](const auto& entry) { return glob_matches(entry.first, name); });
    // The policy for "*" applies only to values that have no fallback.
    const bool has_policy =
        rule != options_.per_rank.end() && (fallback == Fallback::kReject || rule->first != "*");
    if (has_policy && rule->second == PerRankPolicy::kSkip) return nullptr;
    if (has_policy || fallback == Fallback::kRank0) {
      use_first_value = true;
    } else if (fallback == Fallback::kReject) {
      throw_error(
          ErrorCode::kMismatch,
          "{} was saved with one value for each of {} ranks, and this restore has {}. Pass {}.",
          format_entry_name(name), saved_rank_count, rank_count_,
          select_for_caller(
              {.cpp = "a .per_rank rule: PerRankPolicy::kRank0 restores the first rank's value on "
                      "every rank, and kSkip keeps the target's value",
               .python = "per_rank=\"rank0\" to restore the first rank's value on every rank, or "
                         "per_rank=\"skip\" to keep the target's value; a dict from globs to "
                         "policies sets it by name"}));
    }
  }
  const Node* value = use_first_value ? nullptr : source_.rank_value(node, rank_, name);
  // Rank 0 may not have saved it, as for a later pipeline stage.
  if (use_first_value || fallback == Fallback::kRank0) {
    for (int rank = 0; value == nullptr && rank < source_.rank_count(node); ++rank) {
      value = source_.rank_value(node, rank, name);
    }
  }
  return value != nullptr ? unwrap(*value, name, fallback) : nullptr;
}

void Extractor::claim_tensor(TensorId target, TensorId saved) {
  if (claims_[target]) return;
  claims_[target] = saved;
  if (saved >= 0 && state_.tensors[target].info.role == Role::kParameter)
    parameters_.emplace(saved, target);
}

void Extractor::report_absent(const std::string& name) {
  // Policies apply only if the rank count has changed. Otherwise this rank never saved the value.
  (source_.info().ranks == rank_count_ ? plan_.report.missing : plan_.report.skipped)
      .push_back(name);
}

std::optional<std::set<Node>> Extractor::get_local_keys(const Node& dict, const std::string& name) {
  const Node* keys = dict.find(Node::attribute(tag::kKeys));
  if (keys == nullptr || source_.rank_count(*keys) != rank_count_) return std::nullopt;
  const Node* local_keys = source_.rank_value(*keys, rank_, name);
  if (local_keys == nullptr) return std::nullopt;
  return std::set(local_keys->children.begin(), local_keys->children.end());
}

std::optional<Node> Extractor::extract(const Node& saved, const std::string& name,
                                       const Placement& placement) {
  if (placement.hint != nullptr && placement.hint->is_object(tag::kReference)) {
    check_is_reference(saved, name);
    return Node{};
  }
  const Node* node = unwrap(saved, name);
  if (node == nullptr) return std::nullopt;
  if (node->kind == Kind::kTensor) return plan_allocation(*node, name, placement);
  // DCP does not store the types of dicts and keys. Its loader takes them from the target value.
  const Node* prototype = placement.hint != nullptr && source_.info().format == "dcp"
                              ? &placement.hint->unwrap_objects()
                              : nullptr;
  const bool retype =
      prototype != nullptr && prototype->kind == Kind::kDict && node->kind == Kind::kDict;
  if (is_plain(*node) && !retype) return copy_tree(*node);

  std::unordered_map<std::string, const Node*> hints;
  if (placement.hint != nullptr) {
    for (Child& child : list_named_children(placement.hint->unwrap_objects(), name)) {
      hints.emplace(std::move(child.name), child.value);
    }
  }
  const std::optional<std::set<Node>> local_keys = get_local_keys(*node, name);
  Node copy = retype && node->text.empty() ? prototype->copy_without_children()
                                           : node->copy_without_children();
  const bool integer_keys =
      retype && !prototype->children.empty() && prototype->children[0].kind == Kind::kInt;
  for (const Child& child : list_named_children(*node, name)) {
    if (local_keys && !local_keys->contains(*child.key)) continue;
    const auto hint = hints.find(child.name);
    Placement inner = placement;
    inner.hint = hint != hints.end() ? hint->second : nullptr;
    if (placement.hint != nullptr && placement.hint->is_object(tag::kStateful)) {
      inner.requires_objects = placement.hint->unwrap_objects().kind != Kind::kNone;
    }
    if (placement.hint != nullptr && placement.hint->kind == Kind::kDict)
      inner.requires_objects = true;
    if (inner.requires_objects) check_has_target_object(*child.value, inner.hint, child.name);
    std::optional<Node> value = extract(*child.value, child.name, inner);
    const bool partial = !value || (value->kind == Kind::kDict && value->text == tag::kUpdate);
    if (partial && child.key == nullptr) return std::nullopt;
    if (partial) copy.text = tag::kUpdate;
    if (!value) continue;
    if (child.key != nullptr)
      copy.children.push_back(integer_keys ? to_integer_key(*child.key) : *child.key);
    copy.children.push_back(std::move(*value));
  }
  for (size_t i = 0; node->kind == Kind::kDict && i < node->children.size(); i += 2) {
    if (node->children[i].kind == Kind::kAttribute && is_plain(node->children[i + 1])) {
      copy.add(node->children[i], node->children[i + 1]);
    }
  }
  return copy;
}

void Extractor::check_is_reference(const Node& saved, const std::string& name) {
  if (reference_counts_.empty()) {
    for_each_node(Kind::kTensor, source_.tree(),
                  [&](const Node& leaf) { ++reference_counts_[leaf.number]; });
  }
  std::unordered_map<TensorId, int> counts;
  for_each_node(Kind::kTensor, saved, [&](const Node& leaf) { ++counts[leaf.number]; });
  for (const auto& [id, count] : counts) {
    if (source_.tensor(id).role != Role::kParameter || reference_counts_[id] != count) continue;
    throw_error(
        ErrorCode::kMismatch,
        "{} was saved as a separate module, but in the target it is a second reference to another "
        "entry. Make it a copy of that module before the restore.",
        format_entry_name(name));
  }
}

const Tensor* Extractor::get_hint_tensor(const Placement& placement) const {
  if (placement.hint == nullptr || placement.hint->unwrap_objects().kind != Kind::kTensor)
    return nullptr;
  return &state_.tensors[placement.hint->unwrap_objects().number];
}

Device Extractor::choose_device(const TensorInfo& info, const Placement& placement) const {
  if (placement.on_host) return Device::host();
  if (placement.parameter >= 0) return state_.tensors[placement.parameter].info.device();
  if (info.role == Role::kHostOnly) return Device::host();
  const Tensor* hint = get_hint_tensor(placement);
  if (hint != nullptr && hint->info.device() != Device::meta()) return hint->info.device();
  if (!info.device().is_gpu() || gpus_.empty()) return Device::host();
  return std::ranges::contains(gpus_, info.device()) ? info.device() : gpus_[0];
}

Node Extractor::plan_allocation(const Node& saved, const std::string& name,
                                const Placement& placement) {
  const TensorInfo& info = source_.tensor(saved.number);
  TensorAllocation allocation{saved.number, name, choose_device(info, placement)};
  const auto has_same_shape_and_device = [&](const Tensor& tensor) {
    return tensor.info.shape == info.shape && tensor.info.device() == allocation.device;
  };
  const Tensor* hint = get_hint_tensor(placement);
  if (hint != nullptr && has_same_shape_and_device(*hint))
    allocation.like = hint - state_.tensors.data();
  // An optimizer's tensors keep their addresses, which a captured CUDA graph may refer to.
  if (placement.in_place && allocation.like >= 0 && hint->in_place &&
      hint->info.dtype == info.dtype &&
      claims_[allocation.like].value_or(saved.number) == saved.number) {
    allocation.into = allocation.like;
  } else if (placement.parameter >= 0 &&
             has_same_shape_and_device(state_.tensors[placement.parameter])) {
    allocation.like = placement.parameter;
  }
  // A reference to a parameter that the target lacks resolves to the target's parameter.
  if (placement.parameter < 0 && hint == nullptr && !placement.is_temporary &&
      saved.text.ends_with("parameter")) {
    if (const auto found = parameters_.find(saved.number); found != parameters_.end())
      allocation.into = found->second;
  }
  allocation.parameter = placement.parameter;
  allocation.presentation = saved.text;
  allocation.is_temporary = placement.is_temporary;
  if (info.role == Role::kOptimizerState && placement.parameter < 0 && hint == nullptr &&
      is_sharded_job_) {
    throw_error(
        ErrorCode::kMismatch,
        "{} is optimizer state, but no target optimizer determines how to shard it. Put the "
        "optimizer itself into the state, not a wrapper or its state dict.",
        format_entry_name(name));
  }
  const auto get_sharding_source = [&](const TensorAllocation& d) {
    return d.like >= 0 && state_.tensors[d.like].sharded ? d.like : -1;
  };
  std::vector<TensorAllocation>& allocations = plan_.changes.allocations;
  for (auto [existing, end] = allocation_indices_.equal_range(saved.number); existing != end;
       ++existing) {
    const TensorAllocation& tied = allocations[existing->second];
    // Tied state stays tied. A tensor-valued option is copied into each of its target tensors.
    if (placement.parameter < 0 && allocation.into >= 0 && tied.into != allocation.into) continue;
    if (tied.device == allocation.device &&
        get_sharding_source(tied) == get_sharding_source(allocation)) {
      return {Kind::kTensor, existing->second, saved.text};
    }
  }
  allocation_indices_.emplace(saved.number, allocations.size());
  if (allocation.into >= 0 && !claims_[allocation.into]) {
    claim_tensor(allocation.into, saved.number);
    plan_.copies.push_back({saved.number, allocation.into, name});
  }
  allocations.push_back(std::move(allocation));
  return {Kind::kTensor, std::ssize(allocations) - 1, saved.text};
}

}  // namespace ckpt
