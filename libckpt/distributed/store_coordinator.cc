// A store can outlive a restart of the job, so keys belong to an epoch. A process that finds its
// rank already owned in an epoch closes it, and all ranks move to the next. Within an epoch each
// rank counts its operations, and the nth operations of all ranks share these keys:
//
//   status         set once: rank 0's claim of the outcome, or the error that aborted
//   heartbeat/R    incremented while rank R makes progress, and while rank 0 waits
//   N/from/R       rank R's message in round N;  N/sent counts them
//   N/to/R         the reply to rank R
//   missing        the ranks that rank 0 is waiting for, for the other ranks' logs
//   left           the number of ranks that no longer need the store
//
// Rank 0 polls the other ranks and they poll only rank 0, so traffic is linear in the rank count.
#include "distributed/store_coordinator.h"

#include <algorithm>
#include <map>
#include <thread>
#include <utility>

#include "base/caller.h"
#include "base/nonce.h"
#include "base/per_process.h"
#include "base/strings.h"
#include "base/throw_error.h"
#include "distributed/chunked_store.h"

namespace ckpt {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::string_view kClaimed = "claimed";
// How long rank 0, which may host the store, waits for the other ranks to read the outcome.
constexpr Seconds kExitGracePeriod{10};

/// The value of the key "status" for an aborted operation.
struct AbortStatus {
  ErrorCode code;
  std::string operation;
  std::string message;

  [[nodiscard]] std::string encode() const {
    return fmt::format("{}\n{}\n{}", static_cast<int>(code), operation, message);
  }

  static AbortStatus decode(const std::string& status) {
    const size_t first = status.find('\n') + 1;
    const size_t second = status.find('\n', first) + 1;
    return {static_cast<ErrorCode>(std::stoi(status)), status.substr(first, second - first - 1),
            status.substr(second)};
  }
};

/// Thrown in a first round whose epoch has been closed.
struct EpochClosed {};

std::string_view get_local_call_hint() {
  return select_for_caller({.cpp = "omit .group", .python = "pass local=True"});
}

struct ProcessToken {
  std::string text = make_nonce();
};

class Stopwatch {
 public:
  [[nodiscard]] Seconds elapsed() const { return Clock::now() - start_; }
  void reset() { start_ = Clock::now(); }

  /// Returns true, and restarts, if `period` has elapsed.
  bool reset_if_elapsed(Seconds period) {
    if (elapsed() < period) return false;
    reset();
    return true;
  }

 private:
  Clock::time_point start_ = Clock::now();
};

/// The last observed heartbeat of a rank, and the time since it changed.
struct RankProgress {
  int64_t heartbeat = 0;
  Stopwatch idle_time{};
};

class StoreCoordinator final : public Coordinator {
 public:
  StoreCoordinator(Group group, std::string operation)
      : group_(std::move(group)),
        store_(*group_.store),
        messages_(store_),
        operation_(std::move(operation)),
        check_interval_(std::min({group_.timeout / 20, group_.log_interval / 4, Seconds(5)})) {
    join_operation();
  }

  [[nodiscard]] int rank() const override { return group_.rank; }
  [[nodiscard]] int size() const override { return group_.size; }
  [[nodiscard]] Seconds timeout() const override { return group_.timeout; }
  void log(const std::string& message) override { group_.log(message); }

  std::string exchange(std::string message, const Decide& decide) override {
    if (++round_ == 1) message.insert(0, operation_ + '\n');
    for (;; join_operation()) {
      try {
        throw_if_aborted();
        return rank() == 0 ? exchange_as_leader(message, decide) : exchange_as_follower(message);
      } catch (const EpochClosed&) {
      }
    }
  }

  void claim_outcome() override {
    claimed_ = store_.set_once(make_key("status"), std::string(kClaimed)) == kClaimed;
    if (!claimed_) throw_if_aborted();
  }

  void on_progress(int64_t byte_count) override {
    group_.interrupt();
    progressed_ = progressed_ || byte_count > 0;
    if (!since_heartbeat_.reset_if_elapsed(std::min(check_interval_, Seconds(1)))) return;
    if (std::exchange(progressed_, false)) store_.add(make_heartbeat_key(rank()), 1);
    throw_if_aborted();
  }

  void fail(const Error& error) noexcept override {
    if (std::exchange(ended_, true)) return;
    try {
      const std::string status =
          AbortStatus{error.code(), operation_,
                      fmt::format("rank {} failed: {}", rank(), error.what())}
              .encode();
      if (claimed_) store_.set(make_key("status"), status);
      if (!aborted_) store_.set_once(make_key("status"), status);
      const bool skip_grace_period = error.code() == ErrorCode::kTimeout ||  //
                                     error.code() == ErrorCode::kInterrupted;
      leave_operation(skip_grace_period ? Seconds(0.25) : kExitGracePeriod);
    } catch (...) {  // The store is unreachable, which the other ranks detect too.
    }
  }

  void finish() override {
    ended_ = true;
    try {
      store_.remove(make_heartbeat_key(rank()));
      if (!leave_operation(kExitGracePeriod)) return;
      for (const char* name : {"status", "missing", "left"}) store_.remove(make_key(name));
      store_.remove(make_heartbeat_key(0));
    } catch (const Error&) {  // The operation has succeeded even if the store is unreachable.
    }
  }

 private:
  [[nodiscard]] std::string make_key(std::string_view name) const {
    return prefix_ + std::string(name);
  }
  [[nodiscard]] std::string make_heartbeat_key(int key_rank) const {
    return fmt::format("{}heartbeat/{}", prefix_, key_rank);
  }
  [[nodiscard]] std::string make_round_key(std::string_view name, int key_rank = 0) const {
    return fmt::format("{}{}/{}/{}", prefix_, round_, name, key_rank);
  }

  void join_operation() {
    const std::string& token = get_process_singleton<ProcessToken>().text;
    for (int epoch = 0;; ++epoch) {
      epoch_ = fmt::format("libckpt/{}/{}/", size(), epoch);
      if (store_.get(epoch_ + "closed")) continue;
      if (store_.set_once(fmt::format("{}owner/{}", epoch_, rank()), token) == token) break;
      store_.set(epoch_ + "closed", "1");
    }
    // Skips operations that timed out because this rank never made that call.
    std::optional<AbortStatus> aborted;
    do {
      prefix_ =
          fmt::format("{}{}/", epoch_, store_.add(fmt::format("{}calls/{}", epoch_, rank()), 1));
      aborted = read_abort();
    } while (aborted && aborted->code == ErrorCode::kTimeout && aborted->operation != operation_);
    joined_late_ = aborted && aborted->code == ErrorCode::kTimeout;
  }

  std::optional<AbortStatus> read_abort() {
    const std::optional<std::string> status = store_.get(make_key("status"));
    if (!status || *status == kClaimed) return std::nullopt;
    return AbortStatus::decode(*status);
  }

  void throw_if_aborted() {
    if (round_ == 1 && !all_ranks_joined_ && store_.get(epoch_ + "closed")) throw EpochClosed();
    if (const std::optional<AbortStatus> aborted = read_abort()) {
      aborted_ = true;
      constexpr const char* kLateHint =
          " This rank joined after the timeout. If it skipped an earlier collective call for the "
          "same path, its call count is one behind the other ranks'; use a different path to "
          "resynchronize.";
      throw Error(aborted->code, aborted->message + (joined_late_ ? kLateHint : ""));
    }
  }

  // Aborts the operation with an error that concerns the group rather than this rank.
  [[noreturn]] void abort(ErrorCode code, const std::string& message) {
    store_.set_once(make_key("status"), AbortStatus{code, operation_, message}.encode());
    throw_if_aborted();
    ckpt::throw_error(
        code,
        "rank 0 stopped responding while it committed the {}. The path contains either the "
        "old checkpoint or the new one, complete.",
        operation_);
  }

  [[noreturn]] void abort_on_timeout(const std::vector<int>& ranks) {
    abort(ErrorCode::kTimeout,
          fmt::format(
              "the {} timed out after {:g} s: {} {}. Every rank of the group must make the same "
              "call; to make it on one rank only, {}. For slow ranks, raise {} or LIBCKPT_TIMEOUT.",
              operation_, group_.timeout.count(), format_ranks(ranks),
              round_ == 1 ? "never arrived" : "stopped making progress", get_local_call_hint(),
              format_option("timeout")));
  }

  void log_waiting(const std::string& awaited_ranks, const Stopwatch& waited) const {
    group_.log(fmt::format("rank {} has waited {:.0f} s for {} in the {}", rank(),
                           waited.elapsed().count(), awaited_ranks, operation_));
  }

  // Sleeps for a fraction of the time waited. The limit grows with the group, to bound the store's
  // load.
  void sleep_with_backoff(const Stopwatch& waited) const {
    group_.interrupt();
    const Seconds max_delay = std::max(Seconds(0.005), size() * Seconds(50e-6));
    std::this_thread::sleep_for(std::clamp(waited.elapsed() / 8, max_delay / 100, max_delay));
  }

  bool has_stalled(int other_rank, RankProgress& progress) {
    const int64_t heartbeat = store_.add(make_heartbeat_key(other_rank), 0);
    if (heartbeat != std::exchange(progress.heartbeat, heartbeat)) progress.idle_time.reset();
    return progress.idle_time.elapsed() >= group_.timeout;
  }

  std::vector<std::string> gather_messages() {
    std::vector<std::string> messages(size());
    std::map<int, RankProgress> progress;
    for (int other_rank = 1; other_rank < size(); ++other_rank) progress[other_rank];
    const auto collect = [&] {
      std::erase_if(progress, [&](const auto& entry) {
        std::optional<std::string> message = messages_.receive(make_round_key("from", entry.first));
        if (message) messages[entry.first] = std::move(*message);
        return message.has_value();
      });
    };
    Stopwatch waited, since_check, since_log;
    for (; store_.add(make_round_key("sent"), 0) < size() - 1; sleep_with_backoff(waited)) {
      throw_if_aborted();
      if (!since_check.reset_if_elapsed(check_interval_)) continue;
      store_.add(make_heartbeat_key(0), 1);
      collect();
      std::vector<int> missing, stalled;
      for (auto& [other_rank, rank_progress] : progress) {
        missing.push_back(other_rank);
        if (has_stalled(other_rank, rank_progress)) stalled.push_back(other_rank);
      }
      if (!stalled.empty()) abort_on_timeout(stalled);
      store_.set(make_key("missing"), format_ranks(missing));
      if (since_log.reset_if_elapsed(group_.log_interval))
        log_waiting(format_ranks(missing), waited);
    }
    collect();
    store_.remove(make_round_key("sent"));
    store_.remove(make_key("missing"));
    store_.add(make_heartbeat_key(0), 1);
    return messages;
  }

  void check_same_operation(std::vector<std::string>& messages) {
    std::map<std::string, std::vector<int>> callers;
    for (int other_rank = 0; other_rank < size(); ++other_rank) {
      const size_t end = messages[other_rank].find('\n');
      callers[messages[other_rank].substr(0, end)].push_back(other_rank);
      messages[other_rank].erase(0, end + 1);
    }
    if (callers.size() == 1) return;
    callers.erase(operation_);
    abort(ErrorCode::kMismatch,
          fmt::format("the ranks disagree: rank 0 began the {}, and {} the {}. Give every rank the "
                      "same path, or {} for a checkpoint of one rank only.",
                      operation_, format_ranks(callers.begin()->second), callers.begin()->first,
                      get_local_call_hint()));
  }

  std::string exchange_as_leader(const std::string& message, const Decide& decide) {
    std::vector<std::string> messages = gather_messages();
    all_ranks_joined_ = true;
    messages[0] = message;
    if (round_ == 1) check_same_operation(messages);
    std::vector<std::string> replies = decide(std::move(messages));
    if (!claimed_) throw_if_aborted();
    for (int other_rank = 1; other_rank < size(); ++other_rank) {
      messages_.send(make_round_key("to", other_rank),
                     replies[replies.size() == 1 ? 0 : other_rank]);
    }
    return std::move(replies[0]);
  }

  // Called when rank 0 has stalled. One rank finds which other ranks are missing, and the rest wait
  // for its error.
  void report_leader_timeout(const RankProgress& leader) {
    if (store_.add(make_key("timeout_reporters"), 1) > 1 &&
        leader.idle_time.elapsed() < group_.timeout + kExitGracePeriod) {
      return;
    }
    std::vector<int> missing = {0};
    for (int other_rank = 1; round_ == 1 && other_rank < size(); ++other_rank) {
      if (!messages_.receive(make_round_key("from", other_rank))) missing.push_back(other_rank);
    }
    abort_on_timeout(missing);
  }

  std::string exchange_as_follower(const std::string& message) {
    messages_.send(make_round_key("from", rank()), message);
    store_.add(make_round_key("sent"), 1);
    RankProgress leader;
    for (Stopwatch waited, since_check, since_log;; sleep_with_backoff(waited)) {
      if (std::optional<std::string> reply = messages_.receive(make_round_key("to", rank()))) {
        messages_.remove(make_round_key("from", rank()), message.size());
        messages_.remove(make_round_key("to", rank()), reply->size());
        all_ranks_joined_ = true;
        return std::move(*reply);
      }
      throw_if_aborted();
      if (since_check.reset_if_elapsed(check_interval_) && has_stalled(0, leader))
        report_leader_timeout(leader);
      if (since_log.reset_if_elapsed(group_.log_interval)) {
        log_waiting(store_.get(make_key("missing")).value_or("rank 0"), waited);
      }
    }
  }

  // Returns true on rank 0 if all other ranks have left within `timeout`.
  bool leave_operation(Seconds timeout) {
    if (rank() != 0) {
      store_.add(make_key("left"), 1);
      return false;
    }
    for (const Stopwatch waited; waited.elapsed() < std::min(timeout, group_.timeout);) {
      if (store_.add(make_key("left"), 0) >= size() - 1) return true;
      sleep_with_backoff(waited);
    }
    return false;
  }

  Group group_;
  Store& store_;
  ChunkedStore messages_;
  std::string operation_;
  Seconds check_interval_;
  std::string epoch_;
  std::string prefix_;
  int round_ = 0;
  Stopwatch since_heartbeat_;
  bool progressed_ = false;
  bool all_ranks_joined_ = false;
  bool joined_late_ = false;
  bool claimed_ = false;
  bool aborted_ = false;
  bool ended_ = false;
};

}  // namespace

std::unique_ptr<Coordinator> make_store_coordinator(Group group, std::string operation) {
  return std::make_unique<StoreCoordinator>(std::move(group), std::move(operation));
}

}  // namespace ckpt
