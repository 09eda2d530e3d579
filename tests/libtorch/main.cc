// With no arguments, runs the tests. With a command, runs the C++ side of a Python test.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>
#include <torch/optim/schedulers/step_lr.h>

#include <iostream>
#include <torch/csrc/distributed/c10d/FileStore.hpp>

#include "support.h"

namespace ckpt::test {
namespace {

using Arguments = std::vector<std::string>;

// The learning rate differs from every test's, so a test fails unless the saved options are
// applied.
std::unique_ptr<optim::Optimizer> make_optimizer(const std::string& name,
                                                 const nn::Sequential& model) {
  if (name == "SGD") return std::make_unique<optim::SGD>(make_two_param_groups(model), 7.0);
  if (name == "Adam") return std::make_unique<optim::Adam>(make_two_param_groups(model), 7.0);
  if (name == "AdamW") return std::make_unique<optim::AdamW>(make_two_param_groups(model), 7.0);
  if (name == "Adagrad") return std::make_unique<optim::Adagrad>(make_two_param_groups(model), 7.0);
  if (name == "RMSprop") return std::make_unique<optim::RMSprop>(make_two_param_groups(model), 7.0);
  return std::make_unique<optim::LBFGS>(model->parameters(), 7.0);
}

// Arguments: OPTIMIZER STEPS IN OUT. If IN is "-", starts a new Adam run with non-default options.
void run_train(const Arguments& arguments) {
  nn::Sequential model = make_model(99);
  const auto optimizer = make_optimizer(arguments[0], model);
  optim::StepLR scheduler(*optimizer, 2, 0.5);
  int64_t step = 0;
  TrainState state;
  state.add("model", *model).add("optim", *optimizer).add("sched", scheduler).add("step", step);
  if (arguments[2] == "-") {
    dynamic_cast<optim::AdamOptions&>(optimizer->param_groups()[1].options())
        .lr(0.25)
        .betas({0.5, 0.6})
        .amsgrad(true);
  } else {
    restore(state, arguments[2]);
  }
  for (const int64_t last_step = step + std::stoi(arguments[1]); step < last_step; ++step) {
    train_steps(model, *optimizer, 1);
    scheduler.step();
  }
  save(state, arguments[3]);
}

// Arguments: IN OUT. Both are state dicts of the model alone.
void run_weights(const Arguments& arguments) {
  const nn::Sequential model = make_model(99);
  restore(model, arguments[0]);
  save(model, arguments[1], {.format = "torch"});
}

// Arguments: IN OUT. Draws from each generator, and adds 1 to each number.
void run_values(const Arguments& arguments) {
  const at::Generator generator = at::detail::createCPUGenerator(99);
  uint64_t seed = 0;
  double best = 0;
  Path directory;
  std::optional<std::string> note = "initial";
  std::map<int, std::pair<double, bool>> history;
  at::Tensor drawn;
  TrainState state;
  state.add("rng", RNG()).add("generator", generator).add("seed", seed).add("best", best);
  state.add("run", TrainState().add("directory", directory).add("note", note));
  state.add("history", history).add("drawn", drawn);
  restore(state, arguments[0]);
  drawn = torch::cat({torch::rand(3), torch::rand(3, generator)});
  ++seed, ++best, ++history.at(5).first;
  save(state, arguments[1]);
}

// Arguments: GPU RANK SIZE STORE IN OUT. Prints each tensor's device after a restore and a load.
void run_gpu(const Arguments& arguments) {
  const c10::Device device(c10::kCUDA, static_cast<c10::DeviceIndex>(std::stoi(arguments[0])));
  const int size = std::stoi(arguments[2]);
  const Group group = group_of(c10::make_intrusive<c10d::FileStore>(arguments[3], -1),
                               std::stoi(arguments[1]), size);
  nn::Sequential model = make_model(99);
  model->to(device);  // The current device stays 0, as in a program that never sets it.
  optim::Adam optimizer(make_two_param_groups(model));
  TrainState state;
  state.add("rng", RNG()).add("model", replicated(model)).add("optim", optimizer);
  restore(state, arguments[4], {.group = group});
  for (const auto& item : model->named_parameters()) {
    const auto& param_state = dynamic_cast<optim::AdamParamState&>(
        *optimizer.state().at(item.value().unsafeGetTensorImpl()));
    std::cout << "restored " << item.value().device() << ' ' << param_state.exp_avg().device()
              << ' ' << param_state.exp_avg_sq().device() << ' ' << param_state.step() << '\n';
  }
  save_async(state, arguments[5], {.group = group, .overlap = true}).result();
  for (const auto& [name, tensor] : load(arguments[5], device).tensors()) {
    std::cout << "loaded " << name << ' ' << tensor.device() << '\n';
  }
}

// Arguments: OUT. Each copy is still pending on a side stream when the save or restore begins.
void run_streams(const Arguments& arguments) {
  const c10::Device device(c10::kCUDA, 1);
  const c10::DeviceGuard on_device(device);
  at::Tensor tensor = torch::zeros(1000).to(device);
  const c10::StreamGuard on_stream(c10::impl::getDeviceGuardImpl(c10::kCUDA)->getNewStream(device));
  const auto queue_fill = [&](double value) {
    tensor.copy_(torch::full({1000}, value).pin_memory(), /*non_blocking=*/true);
  };
  const Path directory = arguments[0];
  queue_fill(1);
  save(tensor, directory / "1");
  queue_fill(2);
  const PendingSave pending = save_async(tensor, directory / "2");
  queue_fill(3);
  std::cout << tensor.cpu().mean().item<double>() << ' ';
  pending.result();
  queue_fill(4);
  restore(tensor, directory / "1");
  std::cout << tensor.cpu().mean().item<double>() << ' ';
  const at::Tensor half = torch::zeros(1000, torch::kHalf).to(device);
  restore(half, directory / "2", {.cast = true});
  std::cout << half.cpu().to(torch::kFloat).mean().item<double>() << '\n';
}

}  // namespace
}  // namespace ckpt::test

int main(int argc, char** argv) try {
  using namespace ckpt::test;
  testing::InitGoogleTest(&argc, argv);
  at::set_num_threads(1);
  if (argc == 1) return RUN_ALL_TESTS();
  const std::map<std::string, void (*)(const Arguments&)> commands{{"train", run_train},
                                                                   {"weights", run_weights},
                                                                   {"values", run_values},
                                                                   {"gpu", run_gpu},
                                                                   {"streams", run_streams}};
  commands.at(argv[1])({argv + 2, argv + argc});
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
