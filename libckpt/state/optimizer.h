#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/state/state.h"

namespace ckpt {

/// The keys of an optimizer's state dict.
namespace optimizer_key {
inline constexpr std::string_view kState = "state";
inline constexpr std::string_view kGroups = "param_groups";
inline constexpr std::string_view kParams = "params";
inline constexpr std::string_view kParamNames = "param_names";
/// Attribute. After annotate(), maps each key of kState to the list [full name or None, shape].
inline constexpr std::string_view kParameters = "parameters";
/// Attribute, only in a target state: the keys of parameters whose state is on other ranks.
inline constexpr std::string_view kRemoteKeys = "elsewhere";
/// Attribute: the name of the optimizer's class.
inline constexpr std::string_view kClass = "class";
/// Attribute: the base class in torch.optim whose update rule a subclass inherits.
inline constexpr std::string_view kAlgorithm = "algorithm";
}  // namespace optimizer_key

struct OptimizerParameter {
  const Node* key = nullptr;    ///< Its visible name, or its index.
  std::string state_name{};     ///< "optim/state/h.0.weight"
  std::string full_name{};      ///< "model/h.0.weight"; empty if unknown.
  std::optional<Dims> shape{};  ///< Unknown in an unannotated state dict.
  TensorId tensor = -1;         ///< Known only in the caller's state, before annotate().
  const Node* state = nullptr;  ///< Null until its first step.
  const Node* group = nullptr;  ///< Null if the groups differ by rank.
  std::string declared_name{};  ///< Its key if that is a string, else its entry in "param_names".
};

/// Returns true if `node` has the structure of an optimizer's state dict.
bool is_optimizer_dict(const Node& node);

/// A per-parameter view of an optimizer's state dict. For any other tree, `parameters` is empty.
struct OptimizerView {
  /// `groups` and `state` override the entries of `dict`, for entries that differ by rank.
  OptimizerView(const Node& dict, const std::string& name, const Node* groups = nullptr,
                const Node* state = nullptr);

  std::vector<OptimizerParameter> parameters;  ///< In group order.
};

/// Returns true if an optimizer keeps the entry `key` of a parameter's state on the host, given the
/// options in the parameter's `group`.
bool is_host_counter(const Node& key, const Node* group);

}  // namespace ckpt
