#include <torch/serialize.h>

#include "support.h"

namespace ckpt::test {
namespace {

TEST_F(LibTorch, AllDtypesAndStridesRoundTrip) {
  const at::Tensor grid = torch::arange(120).view({2, 3, 4, 5});
  std::map<std::string, at::Tensor> saved{
      {"transposed", grid.transpose(0, 3)},
      {"stepped", grid.slice(2, 0, 4, 2)},
      {"channels_last", grid.contiguous(at::MemoryFormat::ChannelsLast)},
      {"expanded", grid.narrow(0, 0, 1).expand({3, 3, 4, 5})},
      {"conjugate", torch::randn(4, torch::kComplexFloat).conj()},
      {"scalar", torch::tensor(2.5)},
      {"empty", torch::empty({0, 3})}};
  for (const auto type : {at::kBool, at::kByte, at::kShort, at::kHalf, at::kBFloat16, at::kDouble,
                          at::kComplexDouble, at::kFloat8_e4m3fn}) {
    saved[c10::toString(type)] = grid.to(type);
  }
  save(saved, path, {.compress = true});

  std::map<std::string, at::Tensor> target;
  for (const auto& [name, tensor] : saved) {
    target[name] = torch::zeros(tensor.sizes(), tensor.dtype());
  }
  target["stepped"] = torch::zeros_like(grid).slice(2, 0, 4, 2);
  restore(target, path);
  const std::map<std::string, at::Tensor> loaded = load(path).tensors();
  for (const auto& [name, tensor] : saved) {
    EXPECT_TRUE(target[name].equal(tensor)) << name;
    EXPECT_TRUE(loaded.at(name).equal(tensor)) << name;
    EXPECT_EQ(loaded.at(name).dtype(), tensor.dtype()) << name;
  }
}

TEST_F(LibTorch, TiedTensorsLoadTied) {
  const at::Tensor weight = torch::randn({4, 4});
  save(TrainState().add("embed", weight).add("head", weight.detach()), path);
  const Loaded loaded = load(path);
  EXPECT_TRUE(loaded["embed"].tensor().is_same(loaded["head"].tensor()));
}

TEST_F(LibTorch, TensorVariableIsTrackedAndAssignedOnRestore) {
  at::Tensor average;
  at::Tensor unused;
  TrainState state;
  state.add("average", average).add("unused", unused);
  average = torch::ones(3).requires_grad_();
  save(state, path);
  average = at::Tensor();
  restore(state, path);
  EXPECT_TRUE(average.equal(torch::ones(3)));
  EXPECT_TRUE(average.requires_grad());
  EXPECT_FALSE(unused.defined());
}

TEST_F(LibTorch, UnsupportedTensorIsRejectedByName) {
  const auto get_save_error = [&](const at::Tensor& tensor) {
    return get_error_message([&] { save(TrainState().add("w", tensor), path); });
  };
  EXPECT_THAT(get_save_error(torch::eye(2).to_sparse()), HasSubstr("\"w\": it is sparse"));
  EXPECT_THAT(get_save_error(torch::empty(2, torch::kMeta)),
              HasSubstr("\"w\": it is on the meta device"));
  EXPECT_THAT(get_save_error(at::Tensor()), HasSubstr("\"w\": it is an undefined tensor"));
  EXPECT_FALSE(std::filesystem::exists(path));

  save(torch::arange(2.), path);
  EXPECT_THAT(get_error_message([&] { restore(torch::ones(1).expand({2}), path); }),
              HasSubstr("share memory"));
  EXPECT_THAT(get_error_message([&] { restore(torch::empty(2, torch::kMeta), path); }),
              HasSubstr("meta"));
}

TEST_F(LibTorch, DtypeMismatchRequiresCast) {
  const at::Tensor saved = torch::randn({3, 1 << 20});
  save(saved, path);
  const at::Tensor target = torch::zeros({1 << 20, 3}, torch::kBFloat16).t();
  EXPECT_THAT(get_error_message([&] { restore(target, path); }), HasSubstr("float32"));
  restore(target, path, {.cast = true});
  EXPECT_TRUE(target.equal(saved.to(torch::kBFloat16)));
}

TEST_F(LibTorch, RestoreBumpsAutogradVersion) {
  const at::Tensor weight = torch::ones(2).requires_grad_();
  save(weight, path);
  const at::Tensor loss = weight.square().sum();
  restore(weight, path);
  EXPECT_THROW(loss.backward(), c10::Error);
}

TEST_F(LibTorch, SelectAndExcludeSkipNewHead) {
  const nn::Sequential saved = make_model(0);
  save(TrainState().add("model", saved), path);
  nn::Sequential target(nn::Linear(nn::LinearOptions(6, 8).bias(false)), nn::BatchNorm1d(8),
                        nn::Tanh(), nn::Linear(8, 5));
  convert_to_double(*target);
  EXPECT_THAT(get_error_message([&] { restore(target, path, {.select = "model"}); }),
              HasSubstr("[5, 8]"));
  const RestoreReport report = restore(target, path, {.select = "model", .exclude = {"3.*"}});
  EXPECT_TRUE(have_equal_weights(*target->ptr(0), *saved->ptr(0)));
  EXPECT_THAT(report.skipped, ::testing::IsSupersetOf({"3.weight", "3.bias"}));
}

TEST_F(LibTorch, TorchSaveFileRestoresIntoNnAndJitModules) {
  const nn::Sequential saved = make_model(0);
  torch::save(saved, path.string());
  const nn::Sequential target = make_model(1);
  restore(target, path);
  EXPECT_TRUE(have_equal_weights(*saved, *target));

  torch::jit::Module script("Script");
  script.register_parameter("weight", torch::zeros({8, 6}, torch::kDouble), /*is_buffer=*/false);
  restore(script, path, {.strict = false, .rename = {{"0.weight", "weight"}}});
  EXPECT_TRUE(script.attr("weight").toTensor().equal(saved->parameters()[0]));
}

TEST_F(LibTorch, LoadReturnsValuesByName) {
  const nn::Sequential model = make_model(0);
  optim::Adam optimizer(model->parameters(), 0.25);
  int step = 7;
  save(TrainState().add("model", model).add("optim", optimizer).add("step", step), path);

  const Loaded loaded = load(path, {{"model/3.*", "cpu"}, {"*", "meta"}});
  EXPECT_EQ(loaded["step"].as<int>(), 7);
  EXPECT_EQ(loaded["optim"]["param_groups/0/lr"].as<double>(), 0.25);
  EXPECT_TRUE(loaded["model/3.bias"].tensor().equal(model->parameters().back()));
  EXPECT_TRUE(loaded["model/0.weight"].tensor().is_meta());
  EXPECT_EQ(loaded["model"].items().front().first, "0.weight");
  EXPECT_EQ(loaded["model"].tensors().size(), 8);
  EXPECT_FALSE(loaded.contains("epoch"));
  EXPECT_THAT(get_error_message([&] { loaded["epoch"]; }),
              HasSubstr("no \"epoch\". It has \"model\""));
  EXPECT_THAT(get_error_message([&] { std::ignore = loaded["step"].tensor(); }),
              HasSubstr("saved as 7"));
  EXPECT_TRUE(load(path, "meta")["model/3.bias"].tensor().is_meta());
  EXPECT_TRUE(load(path, torch::kCPU)["model/3.bias"].tensor().is_cpu());
}

}  // namespace
}  // namespace ckpt::test
