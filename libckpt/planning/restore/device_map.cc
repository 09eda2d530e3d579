#include "planning/restore/device_map.h"

#include <algorithm>
#include <map>
#include <optional>
#include <ranges>
#include <unordered_map>

#include "base/device_names.h"
#include "base/strings.h"
#include "base/throw_error.h"
#include "planning/restore/name_rules.h"
#include "state/large_trees.h"

namespace ckpt {
namespace {

struct Rule {
  Rule(const std::string& selector_text, const std::string& target_text) {
    const std::string selector = normalize_device_name(selector_text);
    from = parse_device_name(selector);
    from_any_gpu = selector == "cuda:*" || selector == "cuda";
    if (!from && !from_any_gpu) glob = selector_text;

    const std::string target = normalize_device_name(target_text);
    to = target == "meta" ? Device::meta() : parse_device_name(target);
    to_saved = target == "saved";
    if (!to && !to_saved && target != "local" && target != "cuda") {
      throw_error(ErrorCode::kInvalid,
                  "{} is not a target for a device map. Use cpu, cuda:N, local, saved or meta.",
                  quote_string(target_text));
    }
  }

  [[nodiscard]] bool matches(const std::string& name, Device saved) const {
    if (glob) return glob_matches(*glob, name);
    return from_any_gpu ? saved.is_gpu() : from == saved;
  }

  std::optional<std::string> glob;
  std::optional<Device> from;
  bool from_any_gpu = false;
  std::optional<Device> to;  // With neither this nor `to_saved`, the target is the local GPU.
  bool to_saved = false;
};

class DeviceMapper {
 public:
  DeviceMapper(Source& source, const DeviceMap& map, const GpuQueries& gpus)
      : source_(source), gpus_(gpus), tensors_(list_tensors(source)) {
    for (const auto& [selector, target] : map) rules_.emplace_back(selector, target);
    names_.reserve(tensors_.size());
    allocation_indices_.reserve(tensors_.size());
    for (const NamedTensor& tensor : tensors_) {
      names_[tensor.id].push_back(&tensor);
      if (!rules_.empty()) by_name_[tensor.name].emplace(tensor.rank, tensor.id);
    }
  }

  LoadPlan make_load_plan() {
    for (const Rule& rule : rules_) check_rule(rule);
    result_.tree = expand_node(source_.tree());
    return std::move(result_);
  }

  std::unordered_map<TensorId, Device> compute_device_tags() {
    for (const Rule& rule : rules_) {
      if (!rule.to_saved && rule.to.value_or(Device::meta()) == Device::meta()) {
        throw_error(
            ErrorCode::kInvalid,
            "a file cannot tag tensors as \"local\", \"cuda\" or \"meta\". Map to cpu or cuda:N.");
      }
      check_rule(rule);
    }
    std::unordered_map<TensorId, Device> tags;
    for (const auto& [id, names] : names_) {
      // Optimizer state that a rule would move follows its parameter, even if that is not moved.
      const auto [rule, matched_id] = find_deciding_rule(id);
      if (rule != nullptr && !rule->to_saved) tags[id] = choose_device(id);
      if (rule == nullptr && find_first_rule(id) != nullptr && !find_first_rule(id)->to_saved) {
        tags[id] = source_.tensor(matched_id).device();
      }
    }
    return tags;
  }

 private:
  void check_rule(const Rule& rule) {
    if (rule.to) check_exists(*rule.to);
    if (!rule.glob || rule.glob == "*") return;
    const auto matches = [&](const NamedTensor& tensor) { return rule.matches(tensor.name, {}); };
    if (std::ranges::any_of(tensors_, matches)) return;
    const auto names =
        tensors_ | std::views::transform(&NamedTensor::name) | std::ranges::to<std::vector>();
    throw_error(
        ErrorCode::kInvalid,
        "the device map's selector {} is not a device, and matches no tensor of {}. Its tensors "
        "are {}.",
        quote_string(*rule.glob), quote_string(source_.info().path), format_names(names));
  }

  void check_exists(Device device) {
    if (!device.is_gpu()) return;
    if (!gpu_count_) gpu_count_ = gpus_.get_count();
    if (device.index < *gpu_count_) return;
    throw_error(
        ErrorCode::kDevice,
        "the device map needs {}, but this process sees {} GPUs. Map to \"local\" or \"cpu\".",
        device.name(), *gpu_count_);
  }

  // A tied tensor stays tied: it takes the first rule that matches any of its names.
  [[nodiscard]] bool matches(const Rule& rule, TensorId id) const {
    const Device saved = source_.tensor(id).device();
    return std::ranges::any_of(names_.at(id), [&](const NamedTensor* tensor) {
      return rule.matches(tensor->name, saved);
    });
  }

  [[nodiscard]] const Rule* find_first_rule(TensorId id) const {
    const auto rule = std::ranges::find_if(rules_, [&](const Rule& r) { return matches(r, id); });
    return rule != rules_.end() ? &*rule : nullptr;
  }

  [[nodiscard]] std::optional<TensorId> find_parameter(TensorId id) const {
    const NamedTensor& state_tensor = *names_.at(id).front();
    const auto by_rank = by_name_.find(state_tensor.parameter);
    if (state_tensor.parameter.empty() || by_rank == by_name_.end()) return std::nullopt;
    const auto same_rank = by_rank->second.find(state_tensor.rank);
    return (same_rank != by_rank->second.end() ? same_rank : by_rank->second.begin())->second;
  }

  // Returns the rule that determines the device of `id`, and the tensor that it was matched
  // against.
  [[nodiscard]] std::pair<const Rule*, TensorId> find_deciding_rule(TensorId id) const {
    const Role role = source_.tensor(id).role;
    const Rule* rule = find_first_rule(id);
    if (const auto parameter = role == Role::kOptimizerState ? find_parameter(id) : std::nullopt) {
      // Only a glob that does not match the parameter, such as "optim/*", separates optimizer state
      // from it.
      if (rule == nullptr || !rule->glob || matches(*rule, *parameter)) {
        rule = find_first_rule(id = *parameter);
      }
    }
    return {rule, id};
  }

  Device choose_device(TensorId id) {
    if (source_.tensor(id).role == Role::kHostOnly) return Device::host();
    const auto [rule, matched_id] = find_deciding_rule(id);
    if (rule == nullptr) return Device::host();
    if (rule->to) return *rule->to;
    if (rule->to_saved) {
      check_exists(source_.tensor(matched_id).device());
      return source_.tensor(matched_id).device();
    }
    if (!local_gpu_) local_gpu_ = gpus_.get_local();
    return *local_gpu_;
  }

  Node expand_node(const Node& node) {
    if (node.kind < Kind::kTensor) return node;
    Node copy = node.copy_without_children();
    if (node.kind == Kind::kTensor && names_.contains(node.number)) {
      const auto [existing, inserted] =
          allocation_indices_.try_emplace(node.number, result_.allocations.size());
      if (inserted) {
        result_.allocations.push_back(
            {node.number, names_[node.number][0]->name, choose_device(node.number)});
      }
      copy.number = existing->second;
    } else if (node.kind == Kind::kTensor) {  // In a key or an attribute, where no tensor is saved.
      return {};
    } else if (node.kind == Kind::kByRank) {
      for (int rank = 0; rank < source_.rank_count(node); ++rank) {
        const Node* value = source_.rank_value(node, rank, "per-rank values");
        copy.children.push_back(value != nullptr ? expand_node(*value) : Node{});
      }
    } else {
      reserve_children(copy, node.children.size());
      for (const Node& child : node.children) copy.children.push_back(expand_node(child));
    }
    return copy;
  }

  Source& source_;
  const GpuQueries& gpus_;
  std::vector<NamedTensor> tensors_;
  std::vector<Rule> rules_;
  std::unordered_map<TensorId, std::vector<const NamedTensor*>> names_;
  std::unordered_map<std::string_view, std::map<int, TensorId>> by_name_;
  std::unordered_map<TensorId, int64_t> allocation_indices_;
  std::optional<int> gpu_count_;
  std::optional<Device> local_gpu_;
  LoadPlan result_;
};

}  // namespace

LoadPlan map_devices(Source& source, const DeviceMap& map, const GpuQueries& gpus) {
  return DeviceMapper(source, map, gpus).make_load_plan();
}

std::unordered_map<TensorId, Device> remap_devices(Source& source, const DeviceMap& map) {
  const GpuQueries unlimited_gpus{[] { return INT16_MAX; }, {}};
  return DeviceMapper(source, map, unlimited_gpus).compute_device_tags();
}

}  // namespace ckpt
