// How an optimizer's typed options and state map to Python's state dict.
#pragma once

#include <torch/optim/optimizer.h>

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "ckpt/checkpoint/entry.h"

namespace ckpt {

/// Maps the keys of Python's state dict to the members of one group's options or one parameter's
/// state.
struct Fields {
  /// A counter that Python stores as a scalar tensor.
  struct Step {
    int64_t* count;
  };
  /// An option that LibTorch hard-codes. A different saved value is rejected, unless `*scale` is 0.
  struct Fixed {
    bool value;
    const double* scale = nullptr;
  };
  /// Working memory, which is neither saved nor restored.
  struct Scratch {};

  struct Field {
    const char* key;
    std::variant<double*, int64_t*, bool*, std::tuple<double, double>*, std::optional<int64_t>*,
                 std::optional<std::string>*, at::Tensor*, std::deque<at::Tensor>*, Step, Fixed,
                 Scratch>
        member;
    bool optional = false;  ///< For state fields: a checkpoint may omit it.
  };

  Fields(std::initializer_list<Field> fields) : list(fields) {}

  std::vector<Field> list;
};

struct OptimizerKind {
  std::string name;  ///< The Python class name.
  std::function<Fields(torch::optim::OptimizerOptions&)> options;
  std::function<Fields(torch::optim::OptimizerParamState&)> state;
  std::function<std::unique_ptr<torch::optim::OptimizerParamState>()> new_state;
  /// Initializes new state, for an optimizer that needs state before its first step.
  std::function<void(torch::optim::OptimizerParamState&, const at::Tensor& parameter,
                     const torch::optim::OptimizerOptions&)>
      initialize{};
};

template <class Options, class ParamState>
OptimizerKind optimizer_kind(std::string name, Fields (*options)(Options&),
                             Fields (*state)(ParamState&)) {
  return {std::move(name), [options](auto& base) { return options(dynamic_cast<Options&>(base)); },
          [state](auto& base) { return state(dynamic_cast<ParamState&>(base)); },
          [] { return std::make_unique<ParamState>(); }};
}

/// Adapts a custom optimizer for TrainState::add().
Entry optimizer_entry(torch::optim::Optimizer& optimizer, OptimizerKind kind);

}  // namespace ckpt
