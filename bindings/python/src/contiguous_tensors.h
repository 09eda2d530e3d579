#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <unordered_map>

#include "ckpt/state/state.h"

namespace ckpt::python {

namespace nb = nanobind;

/// The fast path for registering tensors with a State, which may have tens of thousands. Accepts
/// contiguous, non-empty tensors without a lazy negation or conjugation. The Python package
/// registers all others.
class ContiguousTensors {
 public:
  /// Each new tensor is appended to `tensors`, at the index of its id. `get_stream(gpu)` is called
  /// once for each GPU.
  ContiguousTensors(State& state, nb::handle tensor_type, nb::list tensors, nb::object get_stream);

  /// Returns the tensor's id, which tied tensors share; nullopt if unsupported or after disable().
  std::optional<TensorId> add(nb::handle tensor);

  /// Like add(), but returns nullopt unless `value` is a torch.Tensor without requires_grad.
  std::optional<TensorId> add_if_untagged(nb::handle value);

  /// Like add(), for a module's parameter or buffer.
  std::optional<TensorId> add_entry(nb::handle tensor, Role role, bool replicated);

  /// Returns the id of this Python object if add_entry() has registered it.
  [[nodiscard]] std::optional<TensorId> find_entry(nb::handle tensor) const;

  void disable() { enabled_ = false; }
  [[nodiscard]] bool has_added() const { return !by_address_.empty(); }
  [[nodiscard]] State& state() const { return state_; }

 private:
  const DType& get_dtype(nb::handle tensor);

  State& state_;
  nb::handle tensor_type_;
  nb::list tensors_;
  nb::object get_stream_;
  nb::object to_dlpack_;
  nb::object is_conj_;
  nb::object is_neg_;
  nb::str dtype_name_;
  nb::str requires_grad_name_;
  bool enabled_ = true;
  std::unordered_map<PyObject*, DType> dtypes_;
  std::unordered_map<PyObject*, TensorId> entries_;
  std::unordered_multimap<const void*, TensorId> by_address_;
};

}  // namespace ckpt::python
