// The entries for tensors, shards and modules.
#include "ckpt/libtorch/tensors.h"
#include "state/names.h"
#include "torch_tensors.h"

namespace ckpt {
namespace {

using libtorch::TorchTensors;

Node encode_tensor(const at::Tensor& tensor, Encoder& encoder, const std::string& name) {
  if (!tensor.defined())
    throw_invalid_value(name, "it is an undefined tensor. Assign it a value first.");
  Node node = encoder.use<TorchTensors>().add(encoder, tensor, name);
  if (tensor.requires_grad()) node.text = "requires_grad";
  return node;
}

}  // namespace

Entry Adapter<at::Tensor>::entry(at::Tensor& tensor) {
  return {[&tensor](Encoder& encoder, const std::string& name) {
            if (tensor.defined()) return encode_tensor(tensor, encoder, name);
            encoder.use<TorchTensors>();
            return encoder.is_restoring() ? Node::object(tag::kStateful, {}) : Node{};
          },
          [&tensor](const Node& change, Decoder& decoder, const std::string& name) {
            if (change.kind == Kind::kNone) return;
            at::Tensor saved = decoder.target.use<TorchTensors>().get_received(change, name);
            if (change.text == "requires_grad" || change.text == "parameter") {
              saved = saved.detach().requires_grad_();
            }
            decoder.changes.emplace_back([&tensor, saved] { tensor = saved; });
          }};
}

Entry Adapter<at::Tensor>::entry(const at::Tensor& tensor) {
  return {[tensor](Encoder& encoder, const std::string& name) {
    return encode_tensor(tensor, encoder, name);
  }};
}

Entry Adapter<Shard>::entry(Shard shard) {
  Entry tensor_entry = make_entry(std::as_const(shard.tensor));
  return sharded(std::move(tensor_entry), {std::move(shard)});
}

Entry sharded(Entry entry, std::vector<Shard> shards) {
  entry.encode = [encode = entry.encode, shards = std::move(shards)](Encoder& encoder,
                                                                     const std::string& name) {
    Node node = encode(encoder, name);
    const int64_t registered_count = std::ssize(encoder.state.tensors);
    for (const Shard& shard : shards) {
      const TensorId id = encode_tensor(shard.tensor, encoder, name).number;
      if (id >= registered_count) {
        throw_invalid_value(
            name,
            "a Shard refers to a tensor that is not part of it. Pass the value's own "
            "tensors, not copies.");
      }
      encoder.declare_shard(id, shard.global_shape, shard.offset, name);
    }
    return node;
  };
  return entry;
}

Entry module_entry(std::function<void(const AddTensor&)> list_tensors) {
  return {[list_tensors = std::move(list_tensors)](Encoder& encoder, const std::string& name) {
            auto& tensors = encoder.use<TorchTensors>();
            Node entries = Node::dict("OrderedDict");
            list_tensors([&](const std::string& key, const at::Tensor& tensor, Role role) {
              if (!tensor.defined()) return;
              Node node = tensors.add(encoder, tensor, join(name, key));
              encoder.state.tensors[node.number].info.role = role;
              entries.add(Node::string(key), std::move(node));
            });
            return Node::object(tag::kModule, std::move(entries));
          },
          // Only non-tensor values reach this function, such as a Python module's extra state.
          [](const Node& change, Decoder& decoder, const std::string& name) {
            for (Child& child : list_named_children(change, name)) {
              decoder.skipped.push_back(std::move(child.name));
            }
          }};
}

}  // namespace ckpt
