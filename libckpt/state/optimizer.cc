#include "state/optimizer.h"

#include "state/by_key.h"
#include "state/names.h"

namespace ckpt {
namespace {

namespace key = optimizer_key;

void read_parameter_record(const Node& record, OptimizerParameter& parameter) {
  if (record.kind == Kind::kTensor) parameter.tensor = record.number;
  if (record.children.size() != 2) return;
  parameter.full_name = record.children[0].text;
  Dims& shape = parameter.shape.emplace();
  shape.reserve(record.children[1].children.size());
  for (const Node& extent : record.children[1].children) shape.push_back(extent.number);
}

bool is_option_enabled(const Node* group, std::string_view option) {
  const Node* value = group != nullptr ? group->find(option) : nullptr;
  return value != nullptr && value->kind == Kind::kBool && value->number != 0;
}

}  // namespace

bool is_optimizer_dict(const Node& node) {
  return node.find(key::kGroups) != nullptr && node.find(key::kState) != nullptr;
}

OptimizerView::OptimizerView(const Node& dict, const std::string& name, const Node* groups,
                             const Node* state) {
  if (!is_optimizer_dict(dict)) return;
  if (groups == nullptr) groups = dict.find(key::kGroups);
  const std::string state_name = join(name, key::kState);
  NodeKeyMap<size_t> parameter_indices;
  const auto get_or_add_parameter = [&](const Node& key) -> OptimizerParameter& {
    const auto [existing, inserted] = parameter_indices.try_emplace(&key, parameters.size());
    if (inserted) parameters.push_back({&key, format_child_name(state_name, key)});
    return parameters[existing->second];
  };

  const Node* records = dict.find(Node::attribute(key::kParameters));
  size_t record_index = 0;
  for (const Node& group : groups->children) {
    const Node* params = group.find(key::kParams);
    if (params == nullptr) continue;
    if (parameters.empty()) {
      parameters.reserve(params->children.size());
      parameter_indices.reserve(params->children.size());
    }
    const Node* names = group.find(key::kParamNames);
    for (const Node& key : params->children) {
      OptimizerParameter& parameter = get_or_add_parameter(key);
      parameter.group = &group;
      const size_t index = &key - params->children.data();
      const bool has_name =
          key.kind != Kind::kString && names != nullptr && index < names->children.size();
      parameter.declared_name = has_name ? names->children[index].text : key.text;
      if (records != nullptr && records->kind == Kind::kList &&
          record_index < records->children.size()) {
        read_parameter_record(records->children[record_index++], parameter);
      }
    }
  }
  if (records != nullptr && records->kind == Kind::kDict) {
    for (size_t i = 0; i < records->children.size(); i += 2) {
      if (records->children[i].kind == Kind::kAttribute) continue;
      read_parameter_record(records->children[i + 1], get_or_add_parameter(records->children[i]));
    }
  }
  if (state == nullptr) state = dict.find(key::kState);
  for (size_t i = 0; state->kind == Kind::kDict && i < state->children.size(); i += 2) {
    auto existing = parameter_indices.find(&state->children[i]);
    if (existing == parameter_indices.end()) {
      const Node integer_key = to_integer_key(state->children[i]);
      existing = parameter_indices.find(&integer_key);
    }
    if (existing != parameter_indices.end())
      parameters[existing->second].state = &state->children[i + 1];
  }
}

bool is_host_counter(const Node& key, const Node* group) {
  return key.kind == Kind::kString && (key.text == "step" || key.text == "mu_product") &&
         !is_option_enabled(group, "fused") && !is_option_enabled(group, "capturable");
}

}  // namespace ckpt
