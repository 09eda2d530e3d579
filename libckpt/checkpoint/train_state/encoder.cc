#include <algorithm>
#include <bit>

#include "base/strings.h"
#include "base/throw_error.h"
#include "checkpoint/adapters.h"
#include "ckpt/checkpoint/buffer.h"
#include "device/cuda/cuda_driver.h"
#include "state/names.h"
#include "state/optimizer.h"

namespace ckpt {
namespace {

void check_buffer(const Buffer& buffer, const std::string& name) {
  int64_t bytes = buffer.dtype.size;
  if (bytes < 1 || bytes > 16 || !std::has_single_bit<uint64_t>(bytes)) {
    throw_invalid_value(name,
                        fmt::format("its elements have {} bytes. Give 1, 2, 4, 8 or 16.", bytes));
  }
  for (const int64_t extent : buffer.shape) {
    if (extent >= 0 && !__builtin_mul_overflow(bytes, extent, &bytes)) continue;
    throw_invalid_value(name,
                        fmt::format("no memory has the shape {}.", format_shape(buffer.shape)));
  }
}

}  // namespace

Encoder::Encoder(const Entry& root, Purpose purpose) : purpose_(purpose) {
  state.tree = root.encode(*this, "");
  // Encodes again if an entry called gpus() before a later entry added a GPU.
  if (cached_gpus_ && *cached_gpus_ != gpus_) {
    state = {};
    library.reset();
    tensors_by_address_.clear();
    shards_.clear();
    state.tree = root.encode(*this, "");
  }
  if (!shards_.empty()) shard_optimizer_state();
  for (auto& [id, shard_info] : shards_) {
    Tensor& tensor = state.tensors[id];
    std::tie(tensor.info.shape, tensor.views[0].box.offset) = shard_info;
    tensor.sharded = true;
  }
}

Node Encoder::add(const DType& dtype, View view, const std::string& name, const void* identity) {
  const bool has_memory = view.bytes() > 0 && view.device != Device::meta();
  if (has_memory) identity = view.data;
  for (auto [existing, end] = tensors_by_address_.equal_range(identity); existing != end;
       ++existing) {
    const Tensor& other = state.tensors[existing->second];
    if (identity != nullptr && other.info.dtype == dtype && other.views[0].box == view.box &&
        other.views[0].strides == view.strides && other.info.device() == view.device) {
      return Node::tensor(existing->second);
    }
  }
  if (has_memory && view.data == nullptr)
    throw_invalid_value(name, "it has no memory. Allocate it first.");
  if (view.device == Device::meta() && !is_restoring()) {
    throw_invalid_value(name, "it is on the meta device and has no values. Initialize it first.");
  }
  if (is_restoring() && !view.is_dense() &&
      has_overlapping_elements(view.box.shape, view.strides, view.element_size)) {
    throw_invalid_value(name,
                        "its elements share memory, so they cannot be restored. Clone it first.");
  }
  if (view.device.is_gpu() && !std::ranges::contains(gpus_, view.device)) {
    gpus_.push_back(view.device);
  }
  if (identity != nullptr) tensors_by_address_.emplace(identity, std::ssize(state.tensors));
  return state.add(Tensor::from_view(dtype, std::move(view)));
}

void Encoder::declare_shard(TensorId id, Dims global_shape, Dims offset, const std::string& name) {
  try {
    check_shard({offset, state.tensors[id].info.shape}, global_shape);
  } catch (const Error& error) {
    throw_invalid_value(name, error.what());
  }
  const std::pair shard_info(std::move(global_shape), std::move(offset));
  if (shards_.try_emplace(id, shard_info).first->second != shard_info) {
    throw_invalid_value(name, "its memory is also declared as another shard. Declare it once.");
  }
}

std::vector<Device> Encoder::gpus() {
  if (!cached_gpus_) cached_gpus_ = gpus_;
  if (!gpus_.empty() || cuda::get_status() != cuda::Status::kStarted) return gpus_;
  const std::optional<Device> current = cuda::get_current_device();
  return current ? std::vector{*current} : gpus_;
}

void Encoder::shard_optimizer_state() {
  for_each_node(Kind::kObject, state.tree, [&](const Node& node) {
    if (!node.is_object(tag::kOptimizer)) return;
    for (const OptimizerParameter& parameter :
         OptimizerView(node.unwrap_objects(), "").parameters) {
      const auto shard = shards_.find(parameter.tensor);
      if (shard == shards_.end() || parameter.state == nullptr) continue;
      for_each_node(Kind::kTensor, *parameter.state, [&](const Node& state_tensor) {
        if (state.tensors[state_tensor.number].info.shape !=
            state.tensors[shard->first].info.shape) {
          return;
        }
        shards_.emplace(state_tensor.number, shard->second);
      });
    }
  });
}

Entry Adapter<Buffer>::entry(Buffer buffer) {
  return {[buffer = std::move(buffer)](Encoder& encoder, const std::string& name) {
    check_buffer(buffer, name);
    const DType& dtype = buffer.dtype;
    Node node = encoder.add(
        dtype,
        View::make_dense(buffer.data, Box::from_shape(buffer.shape), dtype.size, buffer.device),
        name, &buffer);
    if (buffer.device.is_gpu() &&
        encoder.state.streams.try_emplace(buffer.device, buffer.stream).first->second !=
            buffer.stream) {
      throw_invalid_value(
          name, "another buffer on its GPU has a different stream. Use one stream per GPU.");
    }
    if (buffer.global_shape_and_offset) {
      encoder.declare_shard(node.number, buffer.global_shape_and_offset->first,
                            buffer.global_shape_and_offset->second, name);
    }
    return node;
  }};
}

void throw_invalid_value(const std::string& name, const std::string& reason) {
  throw_error(ErrorCode::kInvalid, "cannot use {}: {}", format_entry_name(name), reason);
}

}  // namespace ckpt
