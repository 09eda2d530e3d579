// Data-parallel training of a classifier on the spiral data set. Rerunning the command resumes from
// the latest checkpoint with bit-identical results.
//
//   torchrun --standalone --nproc-per-node 2 --no-python build/sample/train --checkpoint runs/cpp
#include <ATen/CPUGeneratorImpl.h>
#include <ckpt/libtorch.h>
#include <sysexits.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/schedulers/step_lr.h>
#include <unistd.h>

#include <cstdio>
#include <numbers>

#include "job.h"

namespace {

namespace nn = torch::nn;

constexpr int64_t kClassCount = 3;
constexpr int64_t kPointCount = 1200;
constexpr int64_t kGlobalBatchSize = 120;

struct Arguments {
  std::string checkpoint = "runs/cpp";
  int64_t steps = 200;
  int64_t save_every = 50;
  int64_t pause_at = -1;  // Blocks after this step until killed, to test resuming.
  bool cpu = false;
};

Arguments parse_arguments(const std::vector<std::string>& command_line) {
  Arguments arguments;
  const std::map<std::string, int64_t*> integer_options{{"--steps", &arguments.steps},
                                                        {"--save-every", &arguments.save_every},
                                                        {"--pause-at", &arguments.pause_at}};
  for (size_t i = 0; i < command_line.size(); ++i) {
    const std::string& option = command_line[i];
    const std::string value =
        i + 1 < command_line.size() && option != "--cpu" ? command_line[++i] : "";
    char* end = nullptr;
    const int64_t number = std::strtoll(value.c_str(), &end, 10);
    if (option == "--cpu") {
      arguments.cpu = true;
    } else if (option == "--checkpoint" && !value.empty()) {
      arguments.checkpoint = value;
    } else if (integer_options.contains(option) && *end == '\0' && number > 0) {
      *integer_options.at(option) = number;
    } else {
      throw std::invalid_argument(
          "usage: train [--checkpoint DIR] [--steps N] [--save-every N] [--pause-at N] [--cpu]");
    }
  }
  return arguments;
}

/// The only state is `sample_count`, which is equal on all ranks and so valid at any world size.
struct BatchSampler {
  std::pair<torch::Tensor, torch::Tensor> next_batch(const Job& job) {
    const torch::Tensor order =
        torch::randperm(kPointCount, at::detail::createCPUGenerator(sample_count / kPointCount));
    const torch::Tensor local_indices =
        order.narrow(0, sample_count % kPointCount, kGlobalBatchSize)
            .tensor_split(job.size)[job.rank];
    sample_count += kGlobalBatchSize;
    const torch::Tensor labels = local_indices.remainder(kClassCount);
    const torch::Tensor radius = local_indices / kPointCount;
    const torch::Tensor angle = 6 * radius + labels * (2 * std::numbers::pi / kClassCount);
    const torch::Tensor points = torch::stack({radius * angle.cos(), radius * angle.sin()}, 1);
    return {points.to(job.device), labels.to(job.device)};
  }

  int64_t sample_count = 0;
};

void sum_gradients(const std::vector<torch::Tensor>& parameters, const Job& job) {
  std::vector<torch::Tensor> gradients;
  gradients.reserve(parameters.size());
  for (const torch::Tensor& parameter : parameters) gradients.push_back(parameter.grad());
  const torch::Tensor flat = torch::flatten_dense_tensors(gradients);
  job.all_reduce(flat);
  torch::_foreach_copy_(gradients, torch::unflatten_dense_tensors(flat, gradients));
}

/// Returns false if a signal stopped it early.
bool train(const Arguments& arguments, const Job& job) {
  const auto log = [&](const auto&... parts) {
    if (job.rank == 0) std::puts(c10::str(parts...).c_str());
  };
  torch::manual_seed(0);  // All ranks start from the same weights.
  nn::Sequential model(nn::Linear(2, 64), nn::BatchNorm1d(64), nn::ReLU(), nn::Dropout(0.1),
                       nn::Linear(64, 64), nn::ReLU(), nn::Linear(64, kClassCount));
  model->to(job.device);
  torch::manual_seed(job.rank);  // Dropout differs by rank.
  torch::optim::AdamW optimizer(model->parameters(), 1e-2);
  torch::optim::StepLR scheduler(optimizer, 30, 0.8);
  BatchSampler sampler;
  int64_t step = 0;

  ckpt::TrainState state;
  state.add("model", ckpt::replicated(model))
      .add("optim", optimizer)
      .add("sched", scheduler)
      .add("data", sampler.sample_count)
      .add("rng", ckpt::RNG())
      .add("step", step);

  ckpt::Manager manager(arguments.checkpoint, {.retention = {.keep = 2},
                                               .group = ckpt::group_of(job.store, job.backend)});
  if (manager.restore_latest(state)) log("resumed from step ", step);
  for (bool stopping = false; step < arguments.steps && !stopping;) {
    const auto [points, labels] = sampler.next_batch(job);
    // The loss is summed, not averaged, because the ranks' batch sizes may differ.
    const torch::Tensor loss =
        -model->forward(points).log_softmax(1).gather(1, labels.unsqueeze(1)).sum() /
        kGlobalBatchSize;
    loss.backward();
    sum_gradients(model->parameters(), job);
    optimizer.step();
    optimizer.zero_grad();
    scheduler.step();
    ++step;

    stopping = manager.should_stop();
    if (step % arguments.save_every == 0 || step == arguments.steps || stopping) {
      job.all_reduce(loss.detach());
      manager.save(step, state, {{"loss", loss.item<double>()}});
      log("step ", step, ": loss ", loss.item<double>(), ", saving");
    }
    if (step == arguments.pause_at) {
      manager.wait();
      std::printf("paused: process %d\n", getpid());
      pause();
    }
  }
  manager.close();
  return step >= arguments.steps;
}

}  // namespace

int main(int argc, char** argv) try {
  const Arguments arguments = parse_arguments({argv + 1, argv + argc});
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*replace=*/0);
  at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
  const Job job = join_job(arguments.cpu);
  const bool finished = train(arguments, job);
  job.backend->shutdown();
  return finished ? 0 : EX_TEMPFAIL;  // A batch script can requeue on EX_TEMPFAIL.
} catch (const std::exception& error) {
  std::fprintf(stderr, "train: %s\n", error.what());
  return 1;
}
