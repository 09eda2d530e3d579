#include "state/annotate.h"

#include <algorithm>
#include <array>
#include <set>

#include "base/strings.h"
#include "state/by_key.h"
#include "state/names.h"

namespace ckpt {
namespace {

namespace key = optimizer_key;

// The state sizes of torch's generators, which are byte tensors.
constexpr int64_t kCpuGeneratorBytes = 5056;
constexpr int64_t kCudaGeneratorBytes = 16;

// Attribute of a module's state dict: the placeholders through which optimizers refer to parameters
// whose entries are not tensor nodes, by key.
const Node kOpaqueParameters = Node::attribute("opaque_parameters");

class NameCollector {
 public:
  explicit NameCollector(size_t tensor_count) : names_(tensor_count) {}

  // A module within a stateful object may be a second reference to one that the state holds
  // directly, so such objects are visited last.
  std::vector<TensorNames> collect_names(const Node& root) && {
    visit_node(root, "", "", /*in_module=*/false);
    for (size_t i = 0; i < deferred_.size(); ++i) {
      const auto [node, name] = deferred_[i];
      visit_node(*node, name, name, /*in_module=*/false);
    }
    return std::move(names_);
  }

 private:
  void visit_node(const Node& node, const std::string& name, const std::string& owner,
                  bool in_module) {
    if (node.kind == Kind::kTensor) {
      TensorNames& names = names_[node.number];
      const bool first = names.full.empty() || (in_module && !names.in_module);
      names.full.insert(first ? names.full.begin() : names.full.end(), name);
      if (first) names.owner = owner;
      names.in_module = names.in_module || in_module;
    } else if (node.is_object(tag::kStateful) && !in_module) {
      deferred_.emplace_back(node.children.data(), name);
    } else if (!node.is_object(tag::kOptimizer) && !is_plain(node)) {
      if (const Node* parameters = in_module ? node.find(kOpaqueParameters) : nullptr) {
        visit_node(*parameters, name, owner, in_module);
      }
      for (const Child& child : list_named_children(node, name)) {
        visit_node(*child.value, child.name,
                   in_module || node.is_object(tag::kPerRank) ? owner : name,
                   in_module || node.is_object(tag::kModule));
      }
    }
  }

  std::vector<TensorNames> names_;
  std::vector<std::pair<const Node*, std::string>> deferred_;
};

bool is_generator_name(std::string_view name) {
  const std::string lower_name = to_lower_case(name);
  return std::ranges::any_of(std::array{"rng", "random", "generator"},
                             [&](const char* substring) { return lower_name.contains(substring); });
}

class Annotator {
 public:
  explicit Annotator(State& state) : state_(state), names_(list_tensor_names(state)) {}

  void annotate_node(Node& node, const std::string& name) {
    if (is_plain(node)) return;
    if (node.is_object(tag::kRng)) return for_each_tensor(node, mark_host_only);
    if (node.is_object(tag::kModule)) erase_entry(node.children[0], kOpaqueParameters);
    if (is_optimizer_dict(node)) {
      const OptimizerView view(node, name);
      for (const OptimizerParameter& parameter : view.parameters) mark_optimizer_state(parameter);
      Node* records = node.find(Node::attribute(key::kParameters));
      const auto has_tensor = [](const OptimizerParameter& p) { return p.tensor >= 0; };
      if (records != nullptr && records->kind == Kind::kList &&
          std::ranges::all_of(view.parameters, has_tensor)) {
        key_by_name(node, *records, view);
      }
    } else if (node.kind != Kind::kTensor) {
      for (const Child& child : list_named_children(node, name)) {
        annotate_node(node.children[child.index], child.name);
      }
    }
  }

  // Marks generator states that are in the tree as raw tensors.
  void mark_generator_states() {
    const auto is_host_bytes = [](const TensorInfo& info, int64_t size) {
      return info.dtype.name == "uint8" && info.shape == Dims{size} && !info.device().is_gpu() &&
             info.role == Role::kPlain;
    };
    bool has_cpu_generator = false;
    for (Tensor& tensor : state_.tensors) {
      if (!is_host_bytes(tensor.info, kCpuGeneratorBytes)) continue;
      mark_host_only(tensor);
      has_cpu_generator = true;
    }
    for (size_t id = 0; id < names_.size(); ++id) {
      if (is_host_bytes(state_.tensors[id].info, kCudaGeneratorBytes) &&
          (has_cpu_generator || std::ranges::any_of(names_[id].full, is_generator_name))) {
        mark_host_only(state_.tensors[id]);
      }
    }
  }

 private:
  static void mark_host_only(Tensor& tensor) { tensor.info.role = Role::kHostOnly; }

  void for_each_tensor(const Node& node, const auto& visit) {
    for_each_node(Kind::kTensor, node,
                  [&](const Node& leaf) { visit(state_.tensors[leaf.number]); });
  }

  void mark_optimizer_state(const OptimizerParameter& parameter) {
    if (parameter.state == nullptr) return;
    const Tensor* owner = parameter.tensor >= 0 ? &state_.tensors[parameter.tensor] : nullptr;
    const bool on_gpu = owner != nullptr && owner->info.device().is_gpu();
    for (const Child& entry : list_named_children(*parameter.state, "")) {
      const bool is_counter = is_host_counter(entry.subscript(), parameter.group);
      for_each_tensor(*entry.value, [&](Tensor& tensor) {
        if (tensor.info.role != Role::kPlain) return;
        const bool is_offloaded = on_gpu && !tensor.info.device().is_gpu();
        tensor.info.role = is_counter || is_offloaded ? Role::kHostOnly : Role::kOptimizerState;
        tensor.replicated |= owner != nullptr && owner->replicated;
      });
    }
  }

  [[nodiscard]] std::vector<Node> list_visible_names(const OptimizerView& view) const {
    std::set<std::string> owners;
    for (const OptimizerParameter& parameter : view.parameters) {
      const TensorNames& names = names_[parameter.tensor];
      if (!names.full.empty()) owners.insert(names.owner);
    }
    std::vector<Node> keys;
    keys.reserve(view.parameters.size());
    NodeKeyMap<bool> used_keys(view.parameters.size());
    for (const OptimizerParameter& parameter : view.parameters) {
      keys.push_back(get_visible_name(parameter, names_[parameter.tensor], owners.size() > 1));
      if (!used_keys.emplace(&keys.back(), true).second) keys.back() = *parameter.key;
    }
    return keys;
  }

  void key_by_name(Node& dict, Node& records, const OptimizerView& view) const {
    const std::vector<Node> keys = list_visible_names(view);
    std::vector<Node> positions;
    positions.reserve(keys.size());
    NodeKeyMap<const Node*> renamed(keys.size());
    records = Node::dict();
    records.children.reserve(2 * keys.size());
    for (size_t i = 0; i < keys.size(); ++i) {
      const TensorId id = view.parameters[i].tensor;
      Node record = Node::list(std::vector<Node>(2));
      if (!names_[id].full.empty()) record.children[0] = Node::string(names_[id].full[0]);
      Node& shape = record.children[1] = Node::list();
      shape.children.reserve(state_.tensors[id].info.shape.size());
      for (const int64_t extent : state_.tensors[id].info.shape) {
        shape.children.push_back(Node::integer(extent));
      }
      records.add(keys[i], std::move(record));
      renamed[&positions.emplace_back(*view.parameters[i].key)] = &keys[i];
    }
    const auto rename = [&](Node& key) {
      if (const auto existing = renamed.find(&key); existing != renamed.end())
        key = *existing->second;
    };
    for (Node& group : dict.find(key::kGroups)->children) {
      if (Node* params = group.find(key::kParams)) std::ranges::for_each(params->children, rename);
    }
    std::vector<Node>& entries = dict.find(key::kState)->children;
    for (size_t i = 0; i < entries.size(); i += 2) rename(entries[i]);
  }

  State& state_;
  std::vector<TensorNames> names_;
};

}  // namespace

std::vector<TensorNames> list_tensor_names(const State& state) {
  return NameCollector(state.tensors.size()).collect_names(state.tree);
}

Node get_visible_name(const OptimizerParameter& parameter, const TensorNames& names,
                      bool with_owner) {
  if (!names.full.empty()) {
    const size_t prefix_size = with_owner || names.owner.empty() ? 0 : names.owner.size() + 1;
    return Node::string(to_dotted_name(
        std::string_view(names.full[0]).substr(std::min(prefix_size, names.full[0].size()))));
  }
  const Node* param_names = parameter.group->find(key::kParamNames);
  const size_t index = parameter.key - parameter.group->find(key::kParams)->children.data();
  return param_names != nullptr && index < param_names->children.size()
             ? param_names->children[index]
             : *parameter.key;
}

void annotate(State& state) {
  Annotator annotator(state);
  annotator.annotate_node(state.tree, "");
  annotator.mark_generator_states();
}

}  // namespace ckpt
