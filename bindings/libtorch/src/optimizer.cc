// Converts between a LibTorch optimizer and Python's state dict, which indexes parameters by
// position.
#include <ATen/ops/scalar_tensor.h>

#include <algorithm>

#include "base/strings.h"
#include "ckpt/checkpoint/plain.h"
#include "ckpt/libtorch/optimizer_fields.h"
#include "state/names.h"
#include "state/optimizer.h"
#include "torch_tensors.h"

namespace ckpt {
namespace {

namespace key = optimizer_key;
using libtorch::TorchTensors;
using torch::optim::Optimizer;
using torch::optim::OptimizerOptions;
using torch::optim::OptimizerParamState;

/// Returns a field's node, or nullopt if the field is omitted.
struct FieldWriter {
  using Result = std::optional<Node>;

  template <PlainValue T>
  Result operator()(T* value) const {
    return Plain<T>::write(*value);
  }
  Result operator()(at::Tensor* tensor) const {
    return tensor->defined() ? Result(tensors.add(encoder, *tensor, name)) : std::nullopt;
  }
  Result operator()(std::deque<at::Tensor>* list) const {
    Node node = Node::list();
    for (at::Tensor& tensor : *list) node.children.push_back((*this)(&tensor).value_or(Node{}));
    return node;
  }
  Result operator()(Fields::Step step) const {
    return encoder.is_restoring() ? Node{} : tensors.add_count(encoder, *step.count, name);
  }
  Result operator()(Fields::Fixed fixed) const { return Plain<bool>::write(fixed.value); }
  Result operator()(Fields::Scratch /*unused*/) const { return std::nullopt; }

  Encoder& encoder;
  TorchTensors& tensors;
  const std::string& name;
};

/// Sets a field from `saved`. Python may store a number as a scalar tensor or the reverse, so both
/// are accepted.
struct FieldReader {
  template <PlainValue T>
  void operator()(T* value) const {
    *value = Plain<T>::read(unwrap_scalars(saved), name);
  }
  void operator()(at::Tensor* tensor) const {
    *tensor = saved.kind == Kind::kTensor
                  ? tensors.get_received(saved, name)
                  : at::scalar_tensor(plain::to_double(saved, name), at::kDouble);
  }
  void operator()(std::deque<at::Tensor>* list) const {
    for (const Node& item : plain::get_items(saved, name)) {
      FieldReader{tensors, item, name}(&list->emplace_back());
    }
  }
  void operator()(Fields::Step step) const { (*this)(step.count); }
  void operator()(Fields::Fixed /*unused*/) const {}
  void operator()(Fields::Scratch /*unused*/) const {}

  [[nodiscard]] Node unwrap_scalars(Node node) const {
    for_each_node(Kind::kTensor, node, [&](Node& leaf) {
      const at::Tensor tensor = tensors.get_received(leaf, name);
      if (tensor.numel() == 1) leaf = Plain<double>::write(tensor.item().toDouble());
    });
    return node;
  }

  const TorchTensors& tensors;
  const Node& saved;
  const std::string& name;
};

Node write_fields(const Fields& fields, const FieldWriter& writer) {
  Node dict = Node::dict();
  dict.children.reserve(2 * fields.list.size());
  for (const Fields::Field& field : fields.list) {
    if (auto value = std::visit(writer, field.member)) {
      dict.add(Node::string(field.key), std::move(*value));
    }
  }
  return dict;
}

Node encode(Optimizer& optimizer, const OptimizerKind& kind, Encoder& encoder,
            const std::string& name) {
  const FieldWriter writer{encoder, encoder.use<TorchTensors>(), name};
  Node state = Node::dict();
  Node groups = Node::list();
  Node parameters = Node::list();
  for (auto& group : optimizer.param_groups()) {
    Node indices = Node::list();
    for (const at::Tensor& parameter : group.params()) {
      const Node index = Node::integer(std::ssize(parameters.children));
      indices.children.push_back(index);
      parameters.children.push_back(writer.tensors.add(encoder, parameter, name));
      const auto existing = optimizer.state().find(parameter.unsafeGetTensorImpl());
      if (existing != optimizer.state().end() && existing->second) {
        state.add(index, write_fields(kind.state(*existing->second), writer));
      } else {
        // SGD writes through data(), so a step bumps only the version of the optimizer state.
        writer.tensors.exclude_from_overlap(parameters.children.back().number);
      }
    }
    groups.children.push_back(write_fields(kind.options(group.options()), writer));
    groups.children.back().add(Node::string(key::kParams), std::move(indices));
  }
  Node dict = Node::dict();
  dict.add(Node::string(key::kState), std::move(state))
      .add(Node::string(key::kGroups), std::move(groups))
      .add(Node::attribute(key::kParameters), std::move(parameters))
      .add(Node::attribute(key::kClass), Node::string(kind.name));
  return Node::object(tag::kOptimizer, std::move(dict));
}

class OptimizerLoader {
 public:
  OptimizerLoader(const OptimizerKind& kind, const TorchTensors& tensors, std::string name)
      : kind_(kind), tensors_(tensors), name_(std::move(name)) {}

  // Ignores saved options without a field: those that select Python's kernels or come from a
  // scheduler.
  void read_options(const Node& saved, OptimizerOptions& options) const {
    const Fields fields = kind_.options(options);
    for (const Fields::Field& field : fields.list) {
      if (const Node* value = saved.find(field.key)) read(field, *value);
    }
    for (const Fields::Field& field : fields.list) {
      const auto* fixed = std::get_if<Fields::Fixed>(&field.member);
      const Node* value = saved.find(field.key);
      if (fixed == nullptr || value == nullptr || (value->number != 0) == fixed->value) continue;
      if (fixed->scale != nullptr && *fixed->scale == 0) continue;
      throw_unsupported(c10::str("with ", field.key, "=", format_key_name(*value)));
    }
  }

  /// Returns null for a parameter that has no state yet.
  [[nodiscard]] std::unique_ptr<OptimizerParamState> read_state(const Node& saved) const {
    if (saved.kind == Kind::kNone) return nullptr;
    if (saved.kind != Kind::kDict) throw_type_mismatch(saved, name_, "an optimizer's state");
    std::unique_ptr<OptimizerParamState> state = kind_.new_state();
    Fields fields = kind_.state(*state);
    bool is_empty = true;
    for (size_t i = 0; i < saved.children.size(); i += 2) {
      if (saved.children[i + 1].kind == Kind::kNone) continue;
      const std::string& key = saved.children[i].text;
      const auto field = std::ranges::find(fields.list, key, &Fields::Field::key);
      if (field == fields.list.end()) throw_unsupported("with the state " + quote_string(key));
      read(*field, saved.children[i + 1]);
      field->optional = true;
      is_empty = false;
    }
    if (is_empty) return nullptr;
    for (const Fields::Field& field : fields.list) {
      if (!field.optional) throw_unsupported("without the state " + quote_string(field.key));
    }
    return state;
  }

 private:
  void read(const Fields::Field& field, const Node& saved) const {
    std::visit(FieldReader{tensors_, saved, join(name_, field.key)}, field.member);
  }

  [[noreturn]] void throw_unsupported(const std::string& condition) const {
    throw Error(
        ErrorCode::kMismatch,
        c10::str(format_entry_name(name_), " was saved ", condition, ", which LibTorch's ",
                 kind_.name,
                 " does not support. Use the optimizer that saved it, or omit it from the state."));
  }

  const OptimizerKind& kind_;
  const TorchTensors& tensors_;
  std::string name_;
};

void decode(Optimizer& optimizer, const OptimizerKind& kind, const Node& change, Decoder& decoder,
            const std::string& name) {
  const OptimizerLoader loader(kind, decoder.target.use<TorchTensors>(), name);
  std::vector<std::pair<const at::Tensor*, const OptimizerOptions*>> parameters;
  const Node* saved_options = change.find(key::kGroups)->children.data();
  for (auto& group : optimizer.param_groups()) {
    // Validate on a copy, then update in place so that references to the options stay valid.
    const Node& saved = *saved_options++;
    loader.read_options(saved, *group.options().clone());
    decoder.changes.emplace_back(
        [loader, &saved, &group] { loader.read_options(saved, group.options()); });
    for (const at::Tensor& parameter : group.params()) {
      parameters.emplace_back(&parameter, &group.options());
    }
  }
  const std::vector<Node>& states = change.find(key::kState)->children;
  for (size_t i = 0; i < states.size(); i += 2) {
    const auto state =
        std::make_shared<std::unique_ptr<OptimizerParamState>>(loader.read_state(states[i + 1]));
    decoder.changes.emplace_back([&optimizer, &kind, state, target = parameters[states[i].number]] {
      const auto& [parameter, options] = target;
      if (!*state && kind.initialize) {
        *state = kind.new_state();
        kind.initialize(**state, *parameter, *options);
      }
      optimizer.state().erase(parameter->unsafeGetTensorImpl());
      if (*state) optimizer.state()[parameter->unsafeGetTensorImpl()] = std::move(*state);
    });
  }
}

}  // namespace

Entry optimizer_entry(Optimizer& optimizer, OptimizerKind kind) {
  const auto shared_kind = std::make_shared<const OptimizerKind>(std::move(kind));
  return {[&optimizer, shared_kind](Encoder& encoder, const std::string& name) {
            return encode(optimizer, *shared_kind, encoder, name);
          },
          [&optimizer, shared_kind](const Node& change, Decoder& decoder, const std::string& name) {
            decode(optimizer, *shared_kind, change, decoder, name);
          }};
}

}  // namespace ckpt
