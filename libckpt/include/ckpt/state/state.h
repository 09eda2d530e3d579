#pragma once

#include <cstdint>
#include <vector>

#include "ckpt/base/device.h"
#include "ckpt/base/dtype.h"
#include "ckpt/state/node.h"
#include "ckpt/tensor/view.h"

namespace ckpt {

using TensorId = int64_t;

/// The numeric values are stored in checkpoints.
enum class Role : uint8_t {
  kPlain = 0,
  kParameter = 1,
  kBuffer = 2,
  kOptimizerState = 3,  ///< Placed on the device of its parameter.
  kHostOnly = 4,        ///< Step counters, RNG states and NumPy arrays: never placed on a GPU.
};

struct TensorInfo {
  DType dtype;
  Dims shape;                   ///< The global shape.
  std::vector<Device> devices;  ///< The devices it was saved from, in rank order. Never empty.
  Role role = Role::kPlain;

  [[nodiscard]] int64_t bytes() const { return count_elements(shape) * dtype.size; }
  [[nodiscard]] Device device() const { return devices.front(); }
};

/// A tensor in the caller's memory, which must stay valid and unmodified during a save or restore.
struct Tensor {
  TensorInfo info;
  std::vector<View> views;  ///< One view of the full tensor, or this rank's shards.
  bool sharded = false;     ///< The views of all ranks together cover the tensor.
  bool replicated = false;  ///< Other ranks are declared to have copies, so reads may be shared.
  bool in_place = true;     ///< False if a restore must allocate a new tensor instead.

  static Tensor from_view(DType dtype, View view) {
    Tensor tensor{{std::move(dtype), view.box.shape, {view.device}}, {}};
    tensor.views.push_back(std::move(view));
    return tensor;
  }
};

/// The caller's objects, as encoded by an adapter. Tied tensors are one element of `tensors` that
/// several nodes refer to.
///
/// An optimizer is a kObject around torch's index-keyed state dict, with an attribute "parameters"
/// that lists its parameter tensors in group order. annotate() re-keys it by name.
struct State {
  Node tree;
  std::vector<Tensor> tensors;
  Streams streams;

  /// Returns the node that refers to `tensor`.
  Node add(Tensor tensor) {
    tensors.push_back(std::move(tensor));
    return Node::tensor(std::ssize(tensors) - 1);
  }
};

}  // namespace ckpt
