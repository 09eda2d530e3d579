// DLPack gives a tensor's address, device, shape and strides in one call, and rejects the sparse,
// quantized, nested and meta ones.
#include "contiguous_tensors.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>

#include <utility>

namespace ckpt::python {
namespace {

nb::object intern_string(const char* name) { return nb::steal(PyUnicode_InternFromString(name)); }

bool is_contiguous(const nb::dlpack::dltensor& tensor) {
  int64_t stride = 1;
  for (int d = tensor.ndim; d-- > 0; stride *= tensor.shape[d]) {
    if (tensor.strides != nullptr && tensor.shape[d] != 1 && tensor.strides[d] != stride)
      return false;
  }
  return stride > 0;
}

}  // namespace

ContiguousTensors::ContiguousTensors(State& state, nb::handle tensor_type, nb::list tensors,
                                     nb::object get_stream)
    : state_(state),
      tensor_type_(tensor_type),
      tensors_(std::move(tensors)),
      get_stream_(std::move(get_stream)),
      to_dlpack_(nb::module_::import_("torch.utils.dlpack").attr("to_dlpack")),
      is_conj_(tensor_type.attr("is_conj")),
      is_neg_(tensor_type.attr("is_neg")),
      dtype_name_(intern_string("dtype")),
      requires_grad_name_(intern_string("requires_grad")) {}

const DType& ContiguousTensors::get_dtype(nb::handle tensor) {
  const nb::object dtype = tensor.attr(dtype_name_);
  DType& cached = dtypes_[dtype.ptr()];
  if (cached.name.empty()) {
    const auto name = nb::cast<std::string>(nb::str(dtype));
    cached = {name.substr(name.find('.') + 1), nb::cast<int>(dtype.attr("itemsize"))};
  }
  return cached;
}

std::optional<TensorId> ContiguousTensors::add_if_untagged(nb::handle value) {
  if (!value.type().is(tensor_type_) || value.attr(requires_grad_name_).ptr() == Py_True)
    return std::nullopt;
  return add(value);
}

std::optional<TensorId> ContiguousTensors::add_entry(nb::handle tensor, Role role,
                                                     bool replicated) {
  const size_t previous_count = state_.tensors.size();
  const std::optional<TensorId> id = add(tensor);
  if (!id) return std::nullopt;
  if (state_.tensors.size() > previous_count) entries_.emplace(tensor.ptr(), *id);
  state_.tensors[*id].info.role = role;
  state_.tensors[*id].replicated |= replicated;
  return id;
}

std::optional<TensorId> ContiguousTensors::find_entry(nb::handle tensor) const {
  const auto entry = entries_.find(tensor.ptr());
  return enabled_ && entry != entries_.end() ? std::optional(entry->second) : std::nullopt;
}

std::optional<TensorId> ContiguousTensors::add(nb::handle tensor) {
  if (!enabled_) return std::nullopt;
  const nb::object capsule =
      nb::steal(PyObject_CallFunctionObjArgs(to_dlpack_.ptr(), tensor.ptr(), nullptr));
  if (!capsule.is_valid()) {
    if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw nb::python_error();
    PyErr_Clear();
    return std::nullopt;
  }
  const auto* dltensor =
      static_cast<const nb::dlpack::dltensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
  if (dltensor == nullptr) throw nb::python_error();
  const bool on_gpu = dltensor->device.device_type == nb::device::cuda::value;
  const bool is_complex =
      dltensor->dtype.code == static_cast<uint8_t>(nb::dlpack::dtype_code::Complex);
  if ((!on_gpu && dltensor->device.device_type != nb::device::cpu::value) ||
      dltensor->data == nullptr || !is_contiguous(*dltensor) || is_neg_(tensor).ptr() == Py_True ||
      (is_complex && is_conj_(tensor).ptr() == Py_True)) {
    return std::nullopt;
  }

  std::byte* data = static_cast<std::byte*>(dltensor->data) + dltensor->byte_offset;
  const DType& dtype = get_dtype(tensor);
  Dims shape(dltensor->shape, dltensor->shape + dltensor->ndim);
  for (auto [entry, end] = by_address_.equal_range(data); entry != end; ++entry) {
    const TensorInfo& info = state_.tensors[entry->second].info;
    if (info.shape == shape && info.dtype == dtype) return entry->second;
  }
  const Device device = on_gpu ? Device{dltensor->device.device_id} : Device::host();
  if (on_gpu && !state_.streams.contains(device)) {
    state_.streams[device] =
        reinterpret_cast<void*>(nb::cast<uintptr_t>(get_stream_(device.index)));
  }
  Box box{Dims(shape.size()), std::move(shape)};
  const TensorId id =
      state_
          .add(Tensor::from_view(dtype, View::make_dense(data, std::move(box), dtype.size, device)))
          .number;
  by_address_.emplace(data, id);
  tensors_.append(tensor);
  return id;
}

}  // namespace ckpt::python
