#include "doctor/checks/relay_coordinator.h"

#include <fmt/format.h>

#include <algorithm>
#include <sstream>
#include <utility>

namespace ckpt::doctor {
namespace {

constexpr int kMaxGroupSize = 8;
constexpr std::string_view kRelayText = "relay";

// A StepResult holds only printable strings. The prefix makes an empty message a word too.
std::string encode_word(const std::string& message) {
  std::string word = "x";
  for (const char byte : message) word += fmt::format("{:02x}", static_cast<unsigned char>(byte));
  return word;
}

std::string decode_word(const std::string& word) {
  std::string message;
  for (size_t i = 1; i < word.size(); i += 2) {
    message += static_cast<char>(std::stoi(word.substr(i, 2), nullptr, 16));
  }
  return message;
}

class RelayCoordinator final : public Coordinator {
 public:
  RelayCoordinator(const Subprocess::Channel& parent, int rank, int world_size)
      : parent_(parent),
        ranks_(list_group_ranks(rank, world_size)),
        group_rank_(static_cast<int>(std::ranges::find(ranks_, rank) - ranks_.begin())) {}

  [[nodiscard]] int rank() const override { return group_rank_; }
  [[nodiscard]] int size() const override { return static_cast<int>(ranks_.size()); }
  [[nodiscard]] ckpt::Seconds timeout() const override { return get_default_timeout(); }

  std::string exchange(std::string message, const Decide& decide) override {
    std::vector<std::string> messages = run_round({std::move(message)});
    std::vector<std::string> replies;
    if (group_rank_ == 0) {
      replies = decide(std::move(messages));
      replies.resize(ranks_.size(), std::string(replies.at(0)));
    }
    return run_round(replies).at(0);
  }

  void claim_outcome() override {}
  void on_progress(int64_t /*byte_count*/) override {}
  void fail(const Error& /*error*/) noexcept override {}
  void log(const std::string& message) override { log_to_stderr(message); }
  void finish() override {}

 private:
  // Sends `messages[i]` to group rank `i`, and returns the received ones in order of their senders.
  std::vector<std::string> run_round(const std::vector<std::string>& messages) {
    StepResult request{.text = std::string(kRelayText)};
    for (size_t i = 0; i < messages.size(); ++i) {
      request.data += fmt::format("{} {} ", ranks_[i], encode_word(messages[i]));
    }
    parent_.send(encode(request));
    std::istringstream words(parent_.receive());
    std::vector<std::string> received;
    for (std::string word; words >> word;) received.push_back(decode_word(word));
    return received;
  }

  Subprocess::Channel parent_;
  std::vector<int> ranks_;
  int group_rank_;
};

}  // namespace

std::vector<int> list_group_ranks(int rank, int world_size) {
  const int group_count = (world_size + kMaxGroupSize - 1) / kMaxGroupSize;
  std::vector<int> ranks;
  for (int member = rank % group_count; member < world_size; member += group_count) {
    ranks.push_back(member);
  }
  return ranks;
}

std::unique_ptr<Coordinator> create_relay_coordinator(const Subprocess::Channel& parent, int rank,
                                                      int world_size) {
  return std::make_unique<RelayCoordinator>(parent, rank, world_size);
}

bool is_relay_round(const StepResult& result) {
  return result.state == StepResult::kDone && result.text == kRelayText;
}

StepResult route_messages(const StepResults& results) {
  StepResult routed{.findings = merge_findings(results)};
  routed.data_by_rank.resize(results.size());
  for (const StepResult& result : results) {
    if (is_relay_round(result)) routed.text = kRelayText;
    std::istringstream words(result.data);
    size_t recipient = 0;
    for (std::string word; words >> recipient >> word && recipient < results.size();) {
      routed.data_by_rank[recipient] += word + " ";
    }
  }
  return routed;
}

}  // namespace ckpt::doctor
