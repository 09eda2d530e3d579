// The C++ side of libtorch.py. Prints the bytes and tensors of a workload. Then, for each line
// "libckpt|torch save|restore DIRECTORY" on standard input, does that and prints its seconds.
#include <ckpt/libtorch.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/serialize.h>

#include <chrono>
#include <iostream>

namespace {

namespace nn = torch::nn;

nn::Sequential make_model(const std::string& workload) {
  nn::Sequential model;
  if (workload == "many") {
    for (int i = 0; i < 2500; ++i) model->push_back(nn::Linear(64, 64));
    return model;
  }
  model->push_back(nn::Embedding(52'000, 768));
  for (int layer = 0; layer < 12; ++layer) {  // The matrices of a transformer.
    for (const auto& [in, out] : {std::pair{1, 3}, {1, 1}, {1, 4}, {4, 1}}) {
      model->push_back(nn::Linear(768 * in, 768 * out));
    }
  }
  return model;
}

struct Training {
  explicit Training(const std::string& workload)
      : model(make_model(workload)), optimizer(model->parameters()) {
    for (at::Tensor& p : model->parameters()) p.mutable_grad() = torch::randn_like(p);
    optimizer.step();
    optimizer.zero_grad();
    state.add("model", model).add("optim", optimizer);
  }

  std::vector<at::Tensor> list_tensors() {
    std::vector<at::Tensor> all;
    for (const at::Tensor& p : model->parameters()) {
      const auto& adam_state = dynamic_cast<torch::optim::AdamParamState&>(
          *optimizer.state().at(p.unsafeGetTensorImpl()));
      all.insert(all.end(), {p.detach(), adam_state.exp_avg(), adam_state.exp_avg_sq()});
    }
    return all;
  }

  nn::Sequential model;
  torch::optim::Adam optimizer;
  ckpt::TrainState state;
};

void save(const std::string& library, Training& saved, const ckpt::Path& directory) {
  if (library == "libckpt") return ckpt::save(saved.state, directory);
  std::filesystem::create_directory(directory);
  torch::save(saved.model, (directory / "model.pt").string());
  torch::save(saved.optimizer, (directory / "optim.pt").string());
}

void restore(const std::string& library, Training& target, const ckpt::Path& directory) {
  if (library == "libckpt") {
    ckpt::restore(target.state, directory);
  } else {
    torch::load(target.model, (directory / "model.pt").string());
    torch::load(target.optimizer, (directory / "optim.pt").string());
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw std::invalid_argument("usage: libtorch_contenders large|many");
  Training saved(argv[1]);
  // One target per library, because torch::load replaces the target tensors' memory.
  Training libckpt_target(argv[1]);
  Training torch_target(argv[1]);
  size_t bytes = 0;
  for (const at::Tensor& tensor : saved.list_tensors()) bytes += tensor.nbytes();
  std::cout << bytes << ' ' << saved.list_tensors().size() / 3 * 4 << '\n'
            << std::flush;  // Includes Adam's step tensors.

  std::string library;
  std::string action;
  for (std::string directory; std::getline(std::cin >> library >> action >> std::ws, directory);) {
    Training& target = library == "libckpt" ? libckpt_target : torch_target;
    if (action == "restore") std::ranges::for_each(target.list_tensors(), &at::Tensor::zero_);
    const auto start = std::chrono::steady_clock::now();
    action == "save" ? save(library, saved, directory) : restore(library, target, directory);
    const ckpt::Seconds time = std::chrono::steady_clock::now() - start;
    if (action == "restore" &&
        !std::ranges::equal(saved.list_tensors(), target.list_tensors(), at::equal)) {
      throw std::runtime_error(library + " restored wrong values");
    }
    std::cout << time.count() << '\n' << std::flush;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
