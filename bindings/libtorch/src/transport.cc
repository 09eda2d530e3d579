#include "transport.h"

#include "base/strings.h"
#include "checkpoint/adapters.h"
#include "torch_tensors.h"

namespace ckpt::libtorch {
namespace {

using Tensors = std::vector<at::Tensor>;

class BackendTransport final : public Transport {
 public:
  BackendTransport(Backend backend, Device device, Seconds timeout)
      : backend_(std::move(backend)),
        device_(to_torch_device(device)),
        timeout_(std::chrono::ceil<std::chrono::milliseconds>(clamp_transport_timeout(timeout))) {}

  // NCCL's first operation on a group needs all ranks, and only some may later send or receive.
  void open() override {
    if (!device_.is_cuda()) return;
    Tensors probe{at::zeros({1}, device_)};
    backend_->allreduce(probe)->wait(timeout_);
  }

  void pass(int to, std::span<std::byte> out, int from, std::span<std::byte> in) override {
    const at::Tensor target = at::from_blob(in.data(), {std::ssize(in)}, at::kByte);
    Tensors sent{at::from_blob(out.data(), {std::ssize(out)}, at::kByte).to(device_)};
    Tensors received{device_.is_cuda() ? at::empty_like(target, device_) : target};
    try {
      if (device_.is_cuda()) backend_->startCoalescing();
      std::vector works{backend_->recv(received, from, kTransportTag),
                        backend_->send(sent, to, kTransportTag)};
      if (device_.is_cuda()) works = {backend_->endCoalescing()};
      for (const auto& work : works) work->wait(timeout_);
    } catch (const std::exception& error) {
      throw_transport_error(to, from, format_c10d_error(error));
    }
    target.copy_(received[0]);
  }

 private:
  Backend backend_;
  c10::Device device_;
  std::chrono::milliseconds timeout_;
};

}  // namespace

std::string format_c10d_error(const std::exception& error) {
  const auto* with_trace = dynamic_cast<const c10::Error*>(&error);
  return escape_string(with_trace != nullptr ? with_trace->what_without_backtrace() : error.what());
}

std::unique_ptr<Transport> make_transport(Backend backend, Device device, Seconds timeout) {
  return std::make_unique<BackendTransport>(std::move(backend), device, timeout);
}

}  // namespace ckpt::libtorch
