#include "storage/lease.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <condition_variable>
#include <csignal>
#include <fstream>
#include <map>
#include <mutex>
#include <optional>
#include <random>
#include <set>
#include <sstream>
#include <utility>

#include "base/host.h"
#include "base/per_process.h"
#include "base/strings.h"
#include "base/throw_error.h"
#include "codec/digest.h"
#include "storage/staging.h"

namespace ckpt {
namespace {

constexpr std::chrono::seconds kRenewalInterval{5};
constexpr std::chrono::milliseconds kLeasePollInterval{250};

struct ProcessStatus {
  bool is_zombie = false;
  uint64_t start_time = 0;
};

std::optional<ProcessStatus> read_process_status(const std::string& pid) {
  std::string line;
  std::getline(std::ifstream("/proc/" + pid + "/stat"), line);
  // The command name, field 2, is in parentheses and may contain spaces.
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  std::string state;
  std::string skipped;
  uint64_t start_time = 0;
  fields >> state;
  for (int field = 4; field < 22; ++field) fields >> skipped;
  if (!(fields >> start_time)) return std::nullopt;
  return ProcessStatus{state == "Z", start_time};
}

uint64_t generate_random_id() {
  std::random_device random;
  return uint64_t{random()} << 32 | random();
}

// Equal for processes whose PIDs are comparable.
uint64_t compute_pid_namespace_digest() {
  const std::string boot_id = get_host_id();
  struct stat status{};
  if (boot_id.empty() || stat("/proc/self/ns/pid", &status) != 0) return generate_random_id();
  return compute_digest(fmt::format("{} {}", boot_id, status.st_ino)).low;
}

struct LocalWriters {
  uint64_t namespace_digest = compute_pid_namespace_digest();
  uint64_t start_time = read_process_status("self").value_or(ProcessStatus{}).start_time;
  std::mutex mutex;
  std::set<uint64_t> transaction_ids;
};

struct LeaseFields {
  uint64_t id = 0;
  uint64_t namespace_digest = 0;
  uint64_t pid = 0;
  uint64_t start_time = 0;
};

std::string format_lease_name(const LeaseFields& fields) {
  return fmt::format("save-{:016x}-{:016x}-{}-{}", fields.id, fields.namespace_digest, fields.pid,
                     fields.start_time);
}

std::optional<LeaseFields> parse_lease_name(std::string_view name) {
  LeaseFields fields;
  size_t position = 0;
  for (const auto& [field, base] : {std::pair{&fields.id, 16},
                                    {&fields.namespace_digest, 16},
                                    {&fields.pid, 10},
                                    {&fields.start_time, 10}}) {
    position = name.find('-', position) + 1;
    std::from_chars(name.data() + position, name.data() + name.size(), *field, base);
  }
  if (format_lease_name(fields) != name) return std::nullopt;
  return fields;
}

}  // namespace

LeaseHolder::LeaseHolder() : id_(generate_random_id()) {
  auto& writers = get_process_singleton<LocalWriters>();
  name_ = format_lease_name(
      {id_, writers.namespace_digest, static_cast<uint64_t>(getpid()), writers.start_time});
  const std::lock_guard guard(writers.mutex);
  writers.transaction_ids.insert(id_);
}

LeaseHolder::~LeaseHolder() {
  stop_renewal();
  auto& writers = get_process_singleton<LocalWriters>();
  const std::lock_guard guard(writers.mutex);
  writers.transaction_ids.erase(id_);
}

void LeaseHolder::start_renewal(std::function<void()> renew) {
  renewal_thread_ = std::jthread([renew = std::move(renew)](const std::stop_token& stop) {
    std::mutex mutex;
    std::condition_variable_any timer;
    std::unique_lock lock(mutex);
    while (!timer.wait_for(lock, stop, kRenewalInterval, [&] { return stop.stop_requested(); })) {
      run_ignoring_errors(renew);
    }
  });
}

bool is_lease_name(std::string_view name) { return parse_lease_name(name).has_value(); }

std::string_view get_lease_transaction_id(std::string_view name) {
  return name.substr(name.find('-') + 1, 16);
}

uint64_t parse_lease_transaction_id(std::string_view name) {
  const std::optional<LeaseFields> fields = parse_lease_name(name);
  if (!fields)
    throw_error(ErrorCode::kInvalid, "{} is not a transaction token.", quote_string(name));
  return fields->id;
}

WriterState get_writer_state(std::string_view lease_name) {
  auto& writers = get_process_singleton<LocalWriters>();
  const std::optional<LeaseFields> lease = parse_lease_name(lease_name);
  if (!lease || lease->namespace_digest != writers.namespace_digest) return WriterState::kUnknown;
  const auto pid = static_cast<pid_t>(lease->pid);
  if (pid == getpid()) {
    const std::lock_guard guard(writers.mutex);
    return writers.transaction_ids.contains(lease->id) ? WriterState::kRunning : WriterState::kDead;
  }
  // Signal 0 only checks for existence, which works even if /proc hides other users' processes.
  if (kill(pid, 0) != 0 && errno == ESRCH) return WriterState::kDead;
  const std::optional<ProcessStatus> status = read_process_status(std::to_string(pid));
  const bool is_dead = status && (status->is_zombie || status->start_time != lease->start_time);
  return is_dead ? WriterState::kDead : WriterState::kRunning;
}

std::vector<LeaseInfo> wait_for_revocable_leases(
    const Path& target, bool wait, const std::function<std::vector<LeaseInfo>()>& list_leases) {
  const auto deadline = std::chrono::steady_clock::now() + 2 * kLeaseDuration;
  std::map<Path, std::chrono::seconds> previous_ages;
  for (;; std::this_thread::sleep_for(kLeasePollInterval)) {
    std::vector<LeaseInfo> leases = list_leases();
    bool are_revocable = true;
    for (const auto& [path, age] : leases) {
      const WriterState state = get_writer_state(path.filename().native());
      if (state == WriterState::kDead || age >= kLeaseDuration) continue;
      // Timestamps are rounded, so a decrease of one second is not a renewal.
      const bool was_renewed =
          std::exchange(previous_ages[path], age) - age > std::chrono::seconds(1);
      if (!wait || state == WriterState::kRunning || was_renewed ||
          std::chrono::steady_clock::now() > deadline) {
        throw_path_busy(target);
      }
      are_revocable = false;
    }
    if (are_revocable) return leases;
  }
}

void throw_path_busy(const Path& target) {
  throw_error(
      ErrorCode::kBusy,
      "cannot save to {}: another save is writing there now. Give each job its own path; the "
      "ranks of one job must save together, in their process group.",
      quote_string(target.native()));
}

void throw_lease_revoked(const Path& target) {
  throw_error(
      ErrorCode::kBusy,
      "cannot save to {}: another process took over the path during the save, or deleted its "
      "staging directory. Give each job its own path, and save again.",
      quote_string(target.native()));
}

}  // namespace ckpt
