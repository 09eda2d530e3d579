// Adapters for modules. Names and order match Python's state_dict().
#pragma once

#include <torch/csrc/jit/api/module.h>
#include <torch/nn/module.h>

#include <concepts>
#include <memory>
#include <string>

#include "ckpt/libtorch/tensors.h"

namespace ckpt {

inline void list_module_tensors(const torch::nn::Module& module, const std::string& prefix,
                                const AddTensor& add) {
  for (const auto& item : module.named_parameters(/*recurse=*/false)) {
    add(prefix + item.key(), item.value(), Role::kParameter);
  }
  for (const auto& item : module.named_buffers(/*recurse=*/false)) {
    add(prefix + item.key(), item.value(), Role::kBuffer);
  }
  for (const auto& child : module.named_children()) {
    list_module_tensors(*child.value(), prefix + child.key() + '.', add);
  }
}

template <std::derived_from<torch::nn::Module> T>
struct Adapter<T> {
  static Entry entry(T& module) {
    return module_entry([&module](const AddTensor& add) { list_module_tensors(module, "", add); });
  }
};

template <std::derived_from<torch::nn::Module> T>
struct Adapter<std::shared_ptr<T>> {
  static Entry entry(std::shared_ptr<T> module) {
    if (!module) {
      throw Error(ErrorCode::kInvalid, "the module is null. Create it before adding it.");
    }
    return module_entry([module = std::move(module)](const AddTensor& add) {
      list_module_tensors(*module, "", add);
    });
  }
};

/// A module holder declared by TORCH_MODULE, such as torch::nn::Linear.
template <class T>
  requires std::is_base_of_v<torch::detail::ModuleHolderIndicator, T>
struct Adapter<T> {
  static Entry entry(const T& holder) { return make_entry(holder.ptr()); }
};

template <std::same_as<torch::jit::Module> T>
struct Adapter<T> {
  static Entry entry(const T& module) {
    return module_entry([module](const AddTensor& add) {
      for (const auto& item : module.named_parameters()) {
        add(item.name, item.value, Role::kParameter);
      }
      for (const auto& item : module.named_buffers()) add(item.name, item.value, Role::kBuffer);
    });
  }
};

}  // namespace ckpt
