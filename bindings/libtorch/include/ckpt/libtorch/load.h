#pragma once

#include <ATen/core/Tensor.h>

#include <concepts>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ckpt/checkpoint/plain.h"
#include "ckpt/planning/options.h"
#include "ckpt/storage/storage.h"

namespace ckpt {

/// A subtree of a loaded checkpoint. A module or an optimizer appears as its state dict, and a
/// per-rank value as a list indexed by rank. Copies share ownership of the checkpoint's data.
class Loaded {
 public:
  /// Returns the value at a relative name, such as "optim/state/0.weight/exp_avg". Throws
  /// kNotFound.
  Loaded operator[](std::string_view name) const;
  [[nodiscard]] bool contains(std::string_view name) const;

  /// Returns the children of a dict or list, in order, each with its name component.
  [[nodiscard]] std::vector<std::pair<std::string, Loaded>> items() const;

  /// Returns every tensor in this subtree, keyed by relative name.
  [[nodiscard]] std::map<std::string, at::Tensor> tensors() const;

  [[nodiscard]] Kind kind() const { return node_->kind; }

  /// These throw kMismatch for a value of another type.
  [[nodiscard]] at::Tensor tensor() const;
  template <PlainValue T>
  [[nodiscard]] T as() const {
    return Plain<T>::read(*node_, name_);
  }

 private:
  struct Contents;
  friend Loaded load(const Path& path, const DeviceMap& device_map);

  Loaded(std::shared_ptr<const Contents> contents, const Node& node, std::string name)
      : contents_(std::move(contents)), node_(&node.unwrap_objects()), name_(std::move(name)) {}

  std::shared_ptr<const Contents> contents_;
  const Node* node_;
  std::string name_;
};

/// Reads an entire checkpoint of any format into new tensors. Not collective.
Loaded load(const Path& path, const DeviceMap& device_map = {});

/// Loads all tensors to one `target`, such as "local" or a torch::Device.
template <class Target>
  requires std::convertible_to<Target, std::string> || std::convertible_to<Target, c10::Device>
Loaded load(const Path& path, const Target& target) {
  if constexpr (std::convertible_to<Target, std::string>) {
    return load(path, DeviceMap{{"*", target}});
  } else {
    return load(path, c10::Device(target).str());
  }
}

}  // namespace ckpt
