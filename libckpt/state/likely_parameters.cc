#include "state/likely_parameters.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "state/names.h"
#include "state/wrappers.h"

namespace ckpt {
namespace {

// Limits both counts, because every optimizer is matched against every model.
constexpr size_t kMaxCandidateCount = 32;

// The tensors of one dict, as indices into the list of all tensors.
struct Model {
  std::unordered_map<std::string, size_t> by_key;
  std::map<std::pair<Dims, Device>, std::set<size_t>> unclaimed;
};

using Pairs = std::vector<std::pair<const OptimizerParameter*, size_t>>;

std::vector<Model> find_models(const Source& source, std::span<const NamedTensor> tensors) {
  std::vector<Model> models;
  std::unordered_map<std::string, size_t> model_indices;
  std::set<TensorId> seen;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const std::string& name = tensors[i].name;
    const TensorInfo& info = source.tensor(tensors[i].id);
    if (info.role != Role::kPlain && info.role != Role::kParameter) continue;
    const size_t key = name.rfind('/') + 1;
    const auto [existing, inserted] = model_indices.try_emplace(name.substr(0, key), models.size());
    Model& model = inserted ? models.emplace_back() : models[existing->second];
    model.by_key.emplace(strip_wrappers(to_dotted_name(name.substr(key))), i);
    const bool is_buffer = name.ends_with("running_mean") || name.ends_with("running_var");
    if (!is_buffer && seen.insert(tensors[i].id).second) {
      model.unclaimed[{info.shape, info.device()}].insert(i);
    }
  }
  std::ranges::stable_sort(models, std::greater(), [](const Model& m) { return m.by_key.size(); });
  models.resize(std::min(models.size(), kMaxCandidateCount));
  return models;
}

const TensorInfo* find_largest_state_tensor(const Source& source,
                                            const OptimizerParameter& parameter) {
  const TensorInfo* largest = nullptr;
  for (size_t i = 0; parameter.state != nullptr && i < parameter.state->children.size(); ++i) {
    const Node& value = parameter.state->children[i];
    const TensorInfo* info = value.kind == Kind::kTensor ? &source.tensor(value.number) : nullptr;
    if (info == nullptr || info->role != Role::kOptimizerState) continue;
    if (largest == nullptr || count_elements(info->shape) > count_elements(largest->shape))
      largest = info;
  }
  return largest;
}

// Claims the first tensor with the shape of `state_tensor` at or after index `next`, or else the
// first overall. Prefers tensors on the same device.
std::optional<size_t> claim_parameter(Model& model, const TensorInfo& state_tensor, size_t next) {
  auto existing = model.unclaimed.find({state_tensor.shape, state_tensor.device()});
  if (existing == model.unclaimed.end())
    existing = model.unclaimed.lower_bound({state_tensor.shape, Device::meta()});
  if (existing == model.unclaimed.end() || existing->first.first != state_tensor.shape)
    return std::nullopt;
  std::set<size_t>& indices = existing->second;
  const auto following = indices.lower_bound(next);
  const size_t index =
      indices.extract(following != indices.end() ? following : indices.begin()).value();
  if (indices.empty()) model.unclaimed.erase(existing);
  return index;
}

Pairs pair_parameters(const Source& source, const OptimizerView& optimizer, Model& model) {
  Pairs pairs;
  const Node* group = nullptr;
  size_t next = 0;
  for (const OptimizerParameter& parameter : optimizer.parameters) {
    if (std::exchange(group, parameter.group) != parameter.group) next = 0;
    const auto named = model.by_key.find(strip_wrappers(parameter.declared_name));
    if (named != model.by_key.end() && !parameter.declared_name.empty()) {
      pairs.emplace_back(&parameter, named->second);
    } else if (const TensorInfo* state_tensor = find_largest_state_tensor(source, parameter)) {
      const std::optional<size_t> index = claim_parameter(model, *state_tensor, next);
      if (index) pairs.emplace_back(&parameter, next = *index);
    }
  }
  return pairs;
}

}  // namespace

std::unordered_map<std::string, std::string> infer_optimizer_parameters(
    const Source& source, std::span<const NamedTensor> tensors,
    std::span<const OptimizerView> optimizers) {
  std::vector<Model> models = find_models(source, tensors);
  std::unordered_map<std::string, std::string> names;
  for (const OptimizerView& optimizer :
       optimizers.first(std::min(optimizers.size(), kMaxCandidateCount))) {
    Model* best = nullptr;
    size_t max_count = 0;
    for (Model& model : models) {
      Model trial = model;
      const size_t count = pair_parameters(source, optimizer, trial).size();
      if (count > max_count) best = &model;
      max_count = std::max(max_count, count);
    }
    if (best == nullptr) continue;
    for (const auto& [parameter, index] : pair_parameters(source, optimizer, *best)) {
      names[parameter->state_name] = tensors[index].name;
    }
  }
  return names;
}

}  // namespace ckpt
