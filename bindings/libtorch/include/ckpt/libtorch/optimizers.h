// Adapters for the optimizers of torch::optim, and for classes that reuse their options and state.
#pragma once

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <concepts>

#include "ckpt/libtorch/optimizer_fields.h"

namespace ckpt {
namespace optimizer_fields {

namespace optim = torch::optim;

inline constexpr bool kOptional = true;
inline constexpr Fields::Field kMaximizeField{"maximize", Fields::Fixed{false}};

inline Fields get_sgd_option_fields(optim::SGDOptions& options) {
  return {{"lr", &options.lr()},
          {"momentum", &options.momentum()},
          {"dampening", &options.dampening()},
          {"weight_decay", &options.weight_decay()},
          {"nesterov", &options.nesterov()},
          kMaximizeField};
}

inline Fields get_sgd_state_fields(optim::SGDParamState& state) {
  return {{"momentum_buffer", &state.momentum_buffer()}};
}

template <class Options>
Fields get_adam_option_fields(Options& options) {
  return {{"lr", &options.lr()},
          {"betas", &options.betas()},
          {"eps", &options.eps()},
          {"weight_decay", &options.weight_decay()},
          {"amsgrad", &options.amsgrad()},
          kMaximizeField,
          {"decoupled_weight_decay",
           Fields::Fixed{std::same_as<Options, optim::AdamWOptions>, &options.weight_decay()}}};
}

template <class ParamState>
Fields get_adam_state_fields(ParamState& state) {
  return {{"step", Fields::Step{&state.step()}},
          {"exp_avg", &state.exp_avg()},
          {"exp_avg_sq", &state.exp_avg_sq()},
          {"max_exp_avg_sq", &state.max_exp_avg_sq(), kOptional}};
}

inline Fields get_adagrad_option_fields(optim::AdagradOptions& options) {
  return {{"lr", &options.lr()},
          {"lr_decay", &options.lr_decay()},
          {"eps", &options.eps()},
          {"weight_decay", &options.weight_decay()},
          {"initial_accumulator_value", &options.initial_accumulator_value()},
          kMaximizeField};
}

inline Fields get_adagrad_state_fields(optim::AdagradParamState& state) {
  return {{"step", Fields::Step{&state.step()}}, {"sum", &state.sum()}};
}

inline void initialize_adagrad_state(optim::OptimizerParamState& state, const at::Tensor& parameter,
                                     const optim::OptimizerOptions& options) {
  const double value =
      dynamic_cast<const optim::AdagradOptions&>(options).initial_accumulator_value();
  dynamic_cast<optim::AdagradParamState&>(state).sum(at::full_like(parameter.detach(), value));
}

inline Fields get_rmsprop_option_fields(optim::RMSpropOptions& options) {
  return {{"lr", &options.lr()},
          {"momentum", &options.momentum()},
          {"alpha", &options.alpha()},
          {"eps", &options.eps()},
          {"centered", &options.centered()},
          {"weight_decay", &options.weight_decay()},
          kMaximizeField};
}

inline Fields get_rmsprop_state_fields(optim::RMSpropParamState& state) {
  return {{"step", Fields::Step{&state.step()}},
          {"square_avg", &state.square_avg()},
          {"momentum_buffer", &state.momentum_buffer(), kOptional},
          {"grad_avg", &state.grad_avg(), kOptional}};
}

inline Fields get_lbfgs_option_fields(optim::LBFGSOptions& options) {
  return {{"lr", &options.lr()},
          {"max_iter", &options.max_iter()},
          {"max_eval", &options.max_eval()},
          {"tolerance_grad", &options.tolerance_grad()},
          {"tolerance_change", &options.tolerance_change()},
          {"history_size", &options.history_size()},
          {"line_search_fn", &options.line_search_fn()},
          kMaximizeField};
}

inline Fields get_lbfgs_state_fields(optim::LBFGSParamState& state) {
  return {{"func_evals", &state.func_evals()},
          {"n_iter", &state.n_iter()},
          {"al", Fields::Scratch{}, kOptional},
          {"d", &state.d(), kOptional},
          {"t", &state.t(), kOptional},
          {"old_dirs", &state.old_dirs(), kOptional},
          {"old_stps", &state.old_stps(), kOptional},
          {"ro", &state.ro(), kOptional},
          {"H_diag", &state.H_diag(), kOptional},
          {"prev_flat_grad", &state.prev_flat_grad(), kOptional},
          {"prev_loss", &state.prev_loss(), kOptional}};
}

inline OptimizerKind get_optimizer_kind(const optim::OptimizerOptions& options) {
  if (dynamic_cast<const optim::SGDOptions*>(&options)) {
    return optimizer_kind("SGD", get_sgd_option_fields, get_sgd_state_fields);
  }
  if (dynamic_cast<const optim::AdamOptions*>(&options)) {
    return optimizer_kind("Adam", get_adam_option_fields<optim::AdamOptions>,
                          get_adam_state_fields<optim::AdamParamState>);
  }
  if (dynamic_cast<const optim::AdamWOptions*>(&options)) {
    return optimizer_kind("AdamW", get_adam_option_fields<optim::AdamWOptions>,
                          get_adam_state_fields<optim::AdamWParamState>);
  }
  if (dynamic_cast<const optim::AdagradOptions*>(&options)) {
    OptimizerKind kind =
        optimizer_kind("Adagrad", get_adagrad_option_fields, get_adagrad_state_fields);
    kind.initialize = initialize_adagrad_state;
    return kind;
  }
  if (dynamic_cast<const optim::RMSpropOptions*>(&options)) {
    return optimizer_kind("RMSprop", get_rmsprop_option_fields, get_rmsprop_state_fields);
  }
  if (dynamic_cast<const optim::LBFGSOptions*>(&options)) {
    return optimizer_kind("LBFGS", get_lbfgs_option_fields, get_lbfgs_state_fields);
  }
  throw Error(
      ErrorCode::kInvalid,
      "this optimizer has a custom options type. Declare its fields with ckpt::optimizer_kind(), "
      "and add ckpt::optimizer_entry(optimizer, kind).");
}

}  // namespace optimizer_fields

template <std::derived_from<torch::optim::Optimizer> T>
struct Adapter<T> {
  static Entry entry(T& optimizer) {
    return optimizer_entry(optimizer, optimizer_fields::get_optimizer_kind(optimizer.defaults()));
  }
};

}  // namespace ckpt
