#include "torch_tensors.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>

#include <cstring>

#include "base/strings.h"

namespace ckpt::libtorch {
namespace {

c10::ScalarType to_torch_dtype(const DType& dtype) {
  const auto& dtypes_by_name = c10::getStringToDtypeMap();
  const auto iterator = dtypes_by_name.find(dtype.name);
  if (iterator != dtypes_by_name.end() &&
      std::cmp_equal(c10::elementSize(iterator->second), dtype.size)) {
    return iterator->second;
  }
  throw Error(ErrorCode::kVersion,
              c10::str("the checkpoint uses the dtype ", quote_string(dtype.name),
                       ", which this LibTorch lacks. Upgrade LibTorch."));
}

View make_view(const at::Tensor& tensor, const void* data) {
  const int size = static_cast<int>(tensor.element_size());
  const Device device = tensor.is_cuda()   ? Device{tensor.get_device()}
                        : tensor.is_meta() ? Device::meta()
                                           : Device::host();
  View view{static_cast<std::byte*>(const_cast<void*>(data)), Box::from_shape(tensor.sizes().vec()),
            tensor.strides().vec(), size, device};
  for (int64_t& stride : view.strides) stride *= size;
  return view;
}

// Uses DeviceGuardImplInterface, so that the build needs no CUDA headers.
void record_current_stream(Device device, Streams& streams) {
  if (!device.is_gpu() || streams.contains(device)) return;
  register_device_library();
  streams[device] =
      c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(to_torch_device(device)).native_handle();
}

}  // namespace

c10::Device to_torch_device(Device device) {
  if (device.is_gpu()) return {c10::kCUDA, static_cast<c10::DeviceIndex>(device.index)};
  return device == Device::host() ? c10::kCPU : c10::kMeta;
}

at::Tensor wrap_view(const View& view, c10::ScalarType dtype) {
  Dims strides = view.strides;
  for (int64_t& stride : strides) stride /= static_cast<int64_t>(c10::elementSize(dtype));
  const c10::Device device = to_torch_device(view.device);
  return at::for_blob(view.data, view.box.shape)
      .strides(strides)
      .options(at::TensorOptions(dtype).device(device))
      .target_device(device)
      .make_tensor();
}

Node TorchTensors::add(Encoder& encoder, const at::Tensor& tensor, const std::string& name) {
  if (tensor.layout() != c10::kStrided || tensor.is_quantized() || tensor.is_nested()) {
    throw_invalid_value(name, "it is sparse, quantized or nested. Add its dense parts instead.");
  }
  if (!tensor.is_cpu() && !tensor.is_cuda() && !tensor.is_meta()) {
    throw_invalid_value(name,
                        c10::str("it is on ", tensor.device(), ". Move it to the CPU or to CUDA."));
  }
  if (tensor.is_conj() || tensor.is_neg()) {
    if (encoder.is_restoring()) {
      throw_invalid_value(name, "it is a conjugate or negative view. Clone it first.");
    }
    return add(encoder, tensor.detach().resolve_conj().resolve_neg(), name);
  }
  const void* data = tensor.is_meta() || tensor.storage().data() == nullptr ? nullptr
                     : encoder.is_restoring() ? tensor.mutable_data_ptr()
                                              : tensor.const_data_ptr();
  View view = make_view(tensor, data);
  record_current_stream(view.device, encoder.state.streams);
  const DType dtype{std::string(c10::getDtypeNames(tensor.scalar_type()).first), view.element_size};
  Node node = encoder.add(dtype, std::move(view), name, tensor.unsafeGetTensorImpl());
  if (node.number >= std::ssize(tensors_by_id_)) {
    tensors_by_id_.resize(node.number);
    tensors_by_id_.push_back(tensor);
    storages_.push_back(tensor.storage());
  }
  return node;
}

Node TorchTensors::add_count(Encoder& encoder, int64_t count, const std::string& name) {
  double& slot = counts_.emplace_back(static_cast<double>(count));
  const auto as_float = static_cast<float>(count);
  const DType dtype = as_float == slot ? DType{"float32", 4} : DType{"float64", 8};
  if (dtype.size == sizeof as_float) std::memcpy(&slot, &as_float, sizeof as_float);
  return encoder.add(dtype, View::make_dense(&slot, {}, dtype.size), name);
}

at::Tensor TorchTensors::get_received(const Node& node, const std::string& name) const {
  if (node.kind != Kind::kTensor) throw_type_mismatch(node, name, "a tensor");
  return received_[node.number];
}

std::optional<View> TorchTensors::allocate_tensor(const TensorAllocation& allocation,
                                                  const DType& dtype, const Dims& shape,
                                                  Streams& streams) {
  if (allocation.into >= 0) {
    received_.push_back(tensors_by_id_[allocation.into]);
    return std::nullopt;
  }
  const auto options =
      at::TensorOptions(to_torch_dtype(dtype)).device(to_torch_device(allocation.device));
  const bool has_template = allocation.like >= 0 && allocation.like < std::ssize(tensors_by_id_) &&
                            tensors_by_id_[allocation.like].defined();
  const at::Tensor& tensor =
      received_.emplace_back(has_template ? at::empty_like(tensors_by_id_[allocation.like], options)
                                          : at::empty(shape, options));
  if (tensor.is_meta()) return std::nullopt;
  record_current_stream(allocation.device, streams);
  return make_view(tensor, tensor.mutable_data_ptr());
}

void TorchTensors::convert(const View& from, const DType& saved_dtype, const View& into,
                           const DType& target_dtype) {
  const at::Tensor target = wrap_view(into, to_torch_dtype(target_dtype));
  target.copy_(wrap_view(from, to_torch_dtype(saved_dtype)).to(target.scalar_type()));
}

void TorchTensors::mark_written(std::span<const TensorCopy> copies) {
  for (const TensorCopy& copy : copies) {
    if (copy.target >= std::ssize(tensors_by_id_)) continue;
    const at::Tensor& tensor = tensors_by_id_[copy.target];
    if (tensor.defined() && !tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
  }
}

void TorchTensors::track_modifications(SaveInput& input) {
  std::erase_if(input.overlapped, [&](TensorId id) {
    return id >= std::ssize(tensors_by_id_) || !tensors_by_id_[id].defined() ||
           tensors_by_id_[id].is_inference() || excluded_from_overlap_.contains(id);
  });
  std::vector<std::tuple<TensorId, at::Tensor, int64_t>> versions;
  versions.reserve(input.overlapped.size());
  for (const TensorId id : input.overlapped) {
    versions.emplace_back(id, tensors_by_id_[id], tensors_by_id_[id]._version());
  }
  input.find_changed = [versions = std::move(versions)]() -> std::optional<TensorId> {
    for (const auto& [id, tensor, version] : versions) {
      if (tensor._version() != version) return id;
    }
    return std::nullopt;
  };
}

}  // namespace ckpt::libtorch
