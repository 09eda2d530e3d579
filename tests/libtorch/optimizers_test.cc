#include <torch/nn/modules/container/moduledict.h>

#include "support.h"

namespace ckpt::test {
namespace {

TrainState make_training_state(nn::Module& model, optim::Optimizer& optimizer) {
  TrainState state;
  state.add("model", model).add("optim", optimizer);
  return state;
}

template <class Optimizer, class Options>
void expect_exact_resume(const Path& path, const Options& options, int steps_before) {
  nn::Sequential model = make_model(0);
  Optimizer optimizer(model->parameters(), options);
  train_steps(model, optimizer, steps_before);
  save(make_training_state(*model, optimizer), path);
  train_steps(model, optimizer, 2);

  for (const int steps_before_restore : {0, 1}) {
    nn::Sequential resumed = make_model(1);
    Optimizer resumed_optimizer(resumed->parameters(), Options(0.3));
    train_steps(resumed, resumed_optimizer, steps_before_restore);
    restore(make_training_state(*resumed, resumed_optimizer), path);
    train_steps(resumed, resumed_optimizer, 2);
    EXPECT_TRUE(have_equal_weights(*model, *resumed))
        << typeid(Optimizer).name() << ' ' << steps_before << ' ' << steps_before_restore;
  }
}

TEST_F(LibTorch, EveryOptimizerResumesBitForBit) {
  for (const int steps : {0, 3}) {
    expect_exact_resume<optim::SGD>(path, optim::SGDOptions(0.1).momentum(0.9).dampening(0.2),
                                    steps);
    expect_exact_resume<optim::Adam>(path, optim::AdamOptions(0.1).amsgrad(true), steps);
    expect_exact_resume<optim::AdamW>(path, optim::AdamWOptions(0.1).betas({0.5, 0.6}), steps);
    expect_exact_resume<optim::Adagrad>(path, optim::AdagradOptions(0.1).lr_decay(0.1), steps);
    expect_exact_resume<optim::RMSprop>(path, optim::RMSpropOptions().centered(true).momentum(0.5),
                                        steps);
    expect_exact_resume<optim::LBFGS>(path, optim::LBFGSOptions(0.5).max_iter(2).history_size(3),
                                      steps);
  }
}

TEST_F(LibTorch, OptimizerStateIsMatchedByParameterName) {
  const auto make_layers = [](const char* first, const char* second) {
    return nn::ModuleDict(std::vector<std::pair<std::string, std::shared_ptr<nn::Module>>>{
        {first, nn::Linear(4, 4).ptr()}, {second, nn::Linear(4, 4).ptr()}});
  };
  nn::ModuleDict saved = make_layers("a", "b");
  nn::ModuleDict target = make_layers("b", "a");
  optim::Adam stepped(saved->parameters());
  optim::Adam new_optimizer(target->parameters());
  for (at::Tensor& p : saved->parameters()) p.mutable_grad() = torch::randn_like(p);
  stepped.step();
  save(make_training_state(*saved, stepped), path);
  restore(make_training_state(*target, new_optimizer), path);

  const auto get_exp_avg = [](optim::Adam& optimizer, nn::ModuleDict& model, const char* name) {
    auto& param_state = optimizer.state().at(model->named_parameters()[name].unsafeGetTensorImpl());
    return dynamic_cast<optim::AdamParamState&>(*param_state).exp_avg();
  };
  for (const char* name : {"a.weight", "b.weight"}) {
    EXPECT_TRUE(get_exp_avg(new_optimizer, target, name).equal(get_exp_avg(stepped, saved, name)))
        << name;
  }
}

TEST_F(LibTorch, RestoreKeepsStateAndOptionAddresses) {
  nn::Sequential model = make_model(0);
  optim::Adam optimizer(model->parameters());
  train_steps(model, optimizer, 1);
  const auto state = [&]() -> auto& {
    return dynamic_cast<optim::AdamParamState&>(
        *optimizer.state().at(model->parameters()[0].unsafeGetTensorImpl()));
  };
  constexpr int64_t kStepAboveFloatPrecision = (1 << 24) + 1;
  state().step(kStepAboveFloatPrecision);
  save(make_training_state(*model, optimizer), path);
  train_steps(model, optimizer, 1);
  const void* exp_avg = state().exp_avg().data_ptr();
  optim::OptimizerOptions& options = optimizer.param_groups()[0].options();
  options.set_lr(5);

  restore(make_training_state(*model, optimizer), path);
  EXPECT_EQ(state().exp_avg().data_ptr(), exp_avg);
  EXPECT_EQ(state().step(), kStepAboveFloatPrecision);
  EXPECT_EQ(options.get_lr(), 1e-3);
}

TEST_F(LibTorch, DifferentOptimizerIsRejectedWithoutChanges) {
  nn::Sequential model = make_model(0);
  optim::AdamW saved(model->parameters());
  train_steps(model, saved, 1);
  save(make_training_state(*model, saved), path);

  nn::Sequential target = make_model(1);
  optim::Adam adam(target->parameters());
  optim::SGD sgd(target->parameters(), 0.1);
  EXPECT_THAT(get_error_message([&] { restore(make_training_state(*target, adam), path); }),
              HasSubstr("decoupled_weight_decay=True"));
  EXPECT_THAT(get_error_message([&] { restore(make_training_state(*target, sgd), path); }),
              HasSubstr("\"AdamW\""));
  EXPECT_TRUE(have_equal_weights(*target, *make_model(1)));
  EXPECT_TRUE(adam.state().empty());
}

struct LionOptions : optim::OptimizerCloneableOptions<LionOptions> {
  double lr = 1;
};
struct LionState : optim::OptimizerCloneableParamState<LionState> {
  at::Tensor exp_avg;
};
struct Lion : optim::Optimizer {
  explicit Lion(const at::Tensor& p) : Optimizer(std::vector{p}, std::make_unique<LionOptions>()) {}
  at::Tensor step(LossClosure /*closure*/) override { return {}; }
};

TEST_F(LibTorch, CustomOptimizerRoundTrips) {
  const OptimizerKind kind = optimizer_kind(
      "Lion", +[](LionOptions& o) { return Fields{{"lr", &o.lr}}; },
      +[](LionState& s) { return Fields{{"exp_avg", &s.exp_avg}}; });
  const at::Tensor weight = torch::ones(2);
  Lion saved(weight);
  Lion target(weight);
  EXPECT_THAT(get_error_message([&] { TrainState().add("optim", saved); }),
              HasSubstr("optimizer_kind"));
  auto state = std::make_unique<LionState>();
  state->exp_avg = weight * 3;
  saved.state()[weight.unsafeGetTensorImpl()] = std::move(state);
  dynamic_cast<LionOptions&>(saved.param_groups()[0].options()).lr = 0.5;

  save(optimizer_entry(saved, kind), path);
  restore(optimizer_entry(target, kind), path);
  EXPECT_EQ(dynamic_cast<LionOptions&>(target.param_groups()[0].options()).lr, 0.5);
  EXPECT_TRUE(dynamic_cast<LionState&>(*target.state().at(weight.unsafeGetTensorImpl()))
                  .exp_avg.equal(weight * 3));
}

TEST_F(LibTorch, PlateauSchedulerRestoresBadEpochCount) {
  using Plateau = optim::ReduceLROnPlateauScheduler;
  optim::SGD optimizer(std::vector{torch::ones(1)}, 1.0);
  Plateau saved(optimizer, Plateau::min, 0.5, /*patience=*/2);
  for (const float loss : {1.F, 2.F, 2.F}) saved.step(loss);
  save(saved, path);

  Plateau target(optimizer, Plateau::min, 0.5, /*patience=*/2);
  restore(target, path);
  target.step(2);
  EXPECT_EQ(optimizer.param_groups()[0].options().get_lr(), 0.5);
}

TEST_F(LibTorch, OverlappedSaveStoresValuesAtCallTime) {
  nn::Sequential model = make_model(0);
  optim::Adam optimizer(model->parameters(), 0.1);
  train_steps(model, optimizer, 1);
  const TrainState state = make_training_state(*model, optimizer);
  const at::Tensor before = model->parameters()[0].clone();
  const PendingSave pending = save_async(state, path, {.overlap = true});
  wait_copied();
  train_steps(model, optimizer, 1);
  pending.result();
  EXPECT_TRUE(load(path)["model/0.weight"].tensor().equal(before));
}

TEST_F(LibTorch, StepDuringOverlappedSaveFailsOrIsConsistent) {
  for (const double momentum : {0.0, 0.9}) {
    at::Tensor weight = torch::zeros(8 << 20).requires_grad_();
    weight.mutable_grad() = torch::ones_like(weight);
    optim::SGD optimizer(std::vector{weight}, optim::SGDOptions(1).momentum(momentum));
    optimizer.step();
    const PendingSave pending =
        save_async(TrainState().add("w", weight).add("optim", optimizer), path, {.overlap = true});
    optimizer.step();
    const std::string error_message = get_error_message([&] { pending.result(); });
    if (momentum == 0 || error_message == "no error") {
      EXPECT_TRUE(load(path)["w"].tensor().eq(-1).all().item<bool>()) << error_message;
    } else {
      EXPECT_THAT(error_message, HasSubstr("wait_copied()"));
    }
  }
}

}  // namespace
}  // namespace ckpt::test
