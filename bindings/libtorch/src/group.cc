#include "ckpt/libtorch/group.h"

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "distributed/job_store.h"
#include "transport.h"

namespace ckpt {
namespace {

using libtorch::Backend;

class C10dStore final : public JobStore {
 public:
  C10dStore(c10::intrusive_ptr<c10d::Store> store, Backend host_backend, Backend gpu_backend)
      : original_(std::move(store)),
        client_(call_store([&] { return original_->clone(); })),
        host_backend_(std::move(host_backend)),
        gpu_backend_(std::move(gpu_backend)) {}

  void set(const std::string& key, const std::string& value) override {
    call_store([&] { client_->set(key, value); });
  }
  int64_t add(const std::string& key, int64_t amount) override {
    return call_store([&] { return client_->add(key, amount); });
  }
  void remove(const std::string& key) override {
    call_store([&] { client_->deleteKey(key); });
  }

  [[nodiscard]] bool can_send_from(Device device) const override {
    return (device.is_gpu() ? gpu_backend_ : host_backend_).defined();
  }
  std::unique_ptr<Transport> transport(Device device, Seconds timeout) override {
    return libtorch::make_transport(device.is_gpu() ? gpu_backend_ : host_backend_, device,
                                    timeout);
  }

 private:
  std::string compare_set(const std::string& key, const std::string& expected,
                          const std::string& desired) override {
    return call_store([&] { return client_->compareSet(key, expected, desired); });
  }

  template <class Operation>
  static std::invoke_result_t<Operation> call_store(const Operation& operation) {
    try {
      return operation();
    } catch (const std::exception& error) {
      throw_store_unreachable(libtorch::format_c10d_error(error));
    }
  }

  c10::intrusive_ptr<c10d::Store> original_;  // Keeps the server alive for a final save.
  c10::intrusive_ptr<c10d::Store> client_;
  Backend host_backend_;
  Backend gpu_backend_;
};

void check_not_null(bool is_defined, const char* description) {
  if (is_defined) return;
  throw Error(ErrorCode::kInvalid,
              c10::str("the ", description, " is null. Create it before calling group_of()."));
}

Group make_group(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                 Backend host_backend, Backend gpu_backend) {
  check_not_null(store.defined(), "store");
  if (rank < 0 || rank >= size) {
    throw Error(ErrorCode::kInvalid,
                c10::str("rank ", rank, " is out of range for a group of size ", size,
                         ". Pass the rank before the size."));
  }
  const auto owner =
      std::make_shared<C10dStore>(store, std::move(host_backend), std::move(gpu_backend));
  return {.store = owner.get(), .rank = rank, .size = size, .owner = owner};
}

}  // namespace

Group group_of(const c10::intrusive_ptr<c10d::ProcessGroup>& process_group) {
  check_not_null(process_group.defined(), "process group");
  Backend host_backend;
  Backend gpu_backend;
  for (const c10::Device device : process_group->getDeviceTypes()) {
    if (device.is_cpu()) host_backend = process_group->getBackend(c10::kCPU);
    if (device.is_cuda()) gpu_backend = process_group->getBackend(c10::kCUDA);
  }
  return make_group(process_group->getStore(), process_group->getRank(), process_group->getSize(),
                    host_backend, gpu_backend);
}

Group group_of(const c10::intrusive_ptr<c10d::Store>& store, const Backend& backend) {
  check_not_null(backend.defined(), "backend");
  const bool is_nccl = backend->getBackendName().starts_with("nccl");
  return make_group(store, backend->getRank(), backend->getSize(), is_nccl ? Backend() : backend,
                    is_nccl ? backend : Backend());
}

Group group_of(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size) {
  return make_group(store, rank, size, {}, {});
}

}  // namespace ckpt
