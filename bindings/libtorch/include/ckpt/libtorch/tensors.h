#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <vector>

#include "ckpt/checkpoint/train_state.h"

namespace ckpt {

/// A non-const tensor is held by reference, so later assignments are seen. An undefined tensor is
/// saved as None, and a restore assigns the saved tensor to it.
template <>
struct Adapter<at::Tensor> {
  static Entry entry(at::Tensor& tensor);
  static Entry entry(const at::Tensor& tensor);
};

/// Declares `tensor` to be the box at `offset` of a tensor of `global_shape`. The shards of all
/// ranks must cover that tensor. The optimizer state of `tensor` is sharded in the same way.
struct Shard {
  at::Tensor tensor;
  Dims global_shape;
  Dims offset;
};

template <>
struct Adapter<Shard> {
  static Entry entry(Shard shard);
};

/// Declares which tensors of a value, such as a module's parameters, are shards.
Entry sharded(Entry entry, std::vector<Shard> shards);
template <Adaptable T>
Entry sharded(T&& value, std::vector<Shard> shards) {
  return sharded(make_entry(std::forward<T>(value)), std::move(shards));
}

/// Adapts any module type. `list_tensors` passes each entry of its state dict to `add`.
using AddTensor = std::function<void(const std::string& key, const at::Tensor&, Role)>;
Entry module_entry(std::function<void(const AddTensor& add)> list_tensors);

}  // namespace ckpt
