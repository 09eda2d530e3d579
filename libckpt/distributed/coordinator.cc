#include "ckpt/distributed/coordinator.h"

#include <utility>

#include "base/throw_error.h"
#include "distributed/store_coordinator.h"

namespace ckpt {
namespace {

class LocalCoordinator final : public Coordinator {
 public:
  explicit LocalCoordinator(Group group) : group_(std::move(group)) {}

  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] int size() const override { return 1; }
  [[nodiscard]] Seconds timeout() const override { return group_.timeout; }

  std::string exchange(std::string message, const Decide& decide) override {
    std::vector<std::string> messages;
    messages.push_back(std::move(message));
    return std::move(decide(std::move(messages)).at(0));
  }

  void claim_outcome() override {}
  void on_progress(int64_t /*byte_count*/) override { group_.interrupt(); }
  void fail(const Error& /*error*/) noexcept override {}
  void log(const std::string& message) override { group_.log(message); }
  void finish() override {}

 private:
  Group group_;
};

}  // namespace

void log_to_stderr(const std::string& line) { fmt::print(stderr, "libckpt: {}\n", line); }

std::unique_ptr<Coordinator> create_coordinator(Group group, std::string operation) {
  if (!(group.timeout.count() > 0)) {
    throw_error(ErrorCode::kInvalid, "the timeout is {}. Give a number of seconds above 0.",
                group.timeout.count());
  }
  if (!group.interrupt) group.interrupt = [] {};
  if (group.size == 1) return std::make_unique<LocalCoordinator>(std::move(group));
  return make_store_coordinator(std::move(group), std::move(operation));
}

}  // namespace ckpt
