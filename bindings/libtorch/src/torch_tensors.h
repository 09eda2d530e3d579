#pragma once

#include <ATen/core/Tensor.h>

#include <deque>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/train_state/tensor_library.h"
#include "ckpt/checkpoint/entry.h"

namespace ckpt::libtorch {

c10::Device to_torch_device(Device device);

/// Returns a tensor that aliases the memory of `view` and does not own it.
at::Tensor wrap_view(const View& view, c10::ScalarType dtype);

/// Makes LibTorch's allocator and copy kernel the process's DeviceLibrary.
void register_device_library();

/// The LibTorch tensors of one save, restore or load.
class TorchTensors final : public TensorLibrary {
 public:
  /// Registers `tensor`, which must be defined, with `encoder`, which must own this library.
  Node add(Encoder& encoder, const at::Tensor& tensor, const std::string& name);

  /// Registers `count` as a scalar tensor, which is how Python's optimizers store it.
  Node add_count(Encoder& encoder, int64_t count, const std::string& name);

  /// Makes save_async() copy tensor `id` before it returns, even with `overlap`.
  void exclude_from_overlap(TensorId id) { excluded_from_overlap_.insert(id); }

  /// Returns the restored tensor that `node` refers to. Throws kMismatch if `node` is not a tensor.
  [[nodiscard]] at::Tensor get_received(const Node& node, const std::string& name) const;

  std::optional<View> allocate_tensor(const TensorAllocation& allocation, const DType& dtype,
                                      const Dims& shape, Streams& streams) override;
  void convert(const View& from, const DType& saved_dtype, const View& into,
               const DType& target_dtype) override;
  void mark_written(std::span<const TensorCopy> copies) override;
  void track_modifications(SaveInput& input) override;

 private:
  std::vector<at::Tensor> tensors_by_id_;  // Undefined for IDs that are not torch tensors.
  std::vector<c10::Storage> storages_;     // Keeps memory alive across set_data().
  std::deque<double> counts_;
  std::set<TensorId> excluded_from_overlap_;
  std::vector<at::Tensor> received_;
};

}  // namespace ckpt::libtorch
