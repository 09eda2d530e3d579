#pragma once

#include <ckpt/libtorch.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>

#include <cstdlib>
#include <filesystem>
#include <functional>
#include <string>

namespace ckpt::test {

namespace nn = torch::nn;
namespace optim = torch::optim;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

/// Unlike Module::to(), does not convert integer buffers.
inline void convert_to_double(nn::Module& module) {
  for (const auto& tensors : {module.parameters(), module.buffers()}) {
    for (const at::Tensor& tensor : tensors) {
      if (tensor.is_floating_point()) tensor.set_data(tensor.to(torch::kDouble));
    }
  }
}

/// Must match `make_model` in tests/support/libtorch.py.
inline nn::Sequential make_model(uint64_t seed) {
  torch::manual_seed(seed);
  nn::Sequential model(nn::Linear(nn::LinearOptions(6, 8).bias(false)), nn::BatchNorm1d(8),
                       nn::Tanh(), nn::Linear(8, 3));
  convert_to_double(*model);
  return model;
}

/// Returns one group for the last layer and one for the other layers.
inline std::vector<optim::OptimizerParamGroup> make_two_param_groups(const nn::Sequential& model) {
  const std::vector<at::Tensor> all = model->parameters();
  return {std::vector(all.end() - 2, all.end()), std::vector(all.begin(), all.end() - 2)};
}

inline void train_steps(nn::Sequential& model, optim::Optimizer& optimizer, int count) {
  const at::Tensor inputs = torch::arange(96, torch::kDouble).square().sin().view({16, 6});
  for (int i = 0; i < count; ++i) {
    optimizer.step([&] {
      optimizer.zero_grad();
      at::Tensor loss = (model->forward(inputs) - inputs.narrow(1, 0, 3).cos()).square().mean();
      loss.backward();
      return loss;
    });
  }
}

inline bool have_equal_weights(const nn::Module& a, const nn::Module& b) {
  const auto equal = [](const at::Tensor& x, const at::Tensor& y) { return x.equal(y); };
  return std::ranges::equal(a.parameters(), b.parameters(), equal) &&
         std::ranges::equal(a.buffers(), b.buffers(), equal);
}

/// Returns the message of the Error that `action` throws, or "no error".
inline std::string get_error_message(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

class LibTorch : public ::testing::Test {
 protected:
  void SetUp() override {
    std::string name = std::filesystem::temp_directory_path() / "ckpt-libtorch-XXXXXX";
    ASSERT_NE(mkdtemp(name.data()), nullptr);
    path = Path(name) / "checkpoint";
  }
  void TearDown() override {
    if (!path.empty()) std::filesystem::remove_all(path.parent_path());
  }

  Path path;
};

}  // namespace ckpt::test
