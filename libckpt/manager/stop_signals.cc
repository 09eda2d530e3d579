#include "manager/stop_signals.h"

#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <mutex>

#include "base/per_process.h"
#include "ckpt/manager/manager.h"

namespace ckpt {
namespace {

constexpr std::array kSignals{SIGTERM, SIGUSR1};

struct InstanceCount {
  std::mutex mutex;
  int count = 0;
};

std::array<std::atomic<uint64_t>, kSignals.size()> signal_counts{};
std::atomic<pid_t> handler_pid = 0;
std::array<struct sigaction, kSignals.size()> previous_actions;

void count_signal(int signal_number) {
  const size_t index = signal_number == kSignals[0] ? 0 : 1;
  if (getpid() == handler_pid) {
    ++signal_counts[index];
    return;
  }
  // In a forked worker, SIGTERM must keep its effect, and a SIGUSR1 for the job must not kill it.
  const struct sigaction& previous_action = previous_actions[index];
  if (signal_number == SIGUSR1 && previous_action.sa_handler == SIG_DFL) return;
  sigaction(signal_number, &previous_action, nullptr);
  raise(signal_number);
}

auto get_handler(int signal_number) {
  struct sigaction current{};
  sigaction(signal_number, nullptr, &current);
  return current.sa_handler;
}

void install_handler(int signal_number, struct sigaction* previous_action) {
  struct sigaction action{};
  action.sa_handler = count_signal;
  action.sa_flags = SA_RESTART;
  sigaction(signal_number, &action, previous_action);
}

}  // namespace

StopSignals::StopSignals() : initial_counts_{signal_counts[0], signal_counts[1]} {
  auto& instances = get_process_singleton<InstanceCount>();
  const std::lock_guard guard(instances.mutex);
  ++instances.count;
  handler_pid = getpid();
  for (size_t i = 0; i < kSignals.size(); ++i) {
    if (get_handler(kSignals[i]) != count_signal)
      install_handler(kSignals[i], &previous_actions[i]);
  }
}

StopSignals::~StopSignals() {
  auto& instances = get_process_singleton<InstanceCount>();
  const std::lock_guard guard(instances.mutex);
  if (instances.count == 0 || --instances.count > 0) return;  // It is 0 in a forked child.
  for (size_t i = 0; i < kSignals.size(); ++i) {
    if (get_handler(kSignals[i]) == count_signal)
      sigaction(kSignals[i], &previous_actions[i], nullptr);
  }
}

bool StopSignals::poll_signals() const {
  for (const int signal_number : kSignals) {
    if (get_handler(signal_number) == SIG_DFL) install_handler(signal_number, nullptr);
  }
  return has_received_sigterm() || signal_counts[1] != initial_counts_[1];
}

bool StopSignals::has_received_sigterm() const { return signal_counts[0] != initial_counts_[0]; }

void shield_worker() {
  struct sigaction action{};
  action.sa_sigaction = [](int signal_number, siginfo_t* info, void* /*context*/) {
    if (signal_number == SIGTERM && info->si_pid == getppid()) _exit(0);
  };
  action.sa_flags = SA_RESTART | SA_SIGINFO;
  for (const int signal_number : kSignals) sigaction(signal_number, &action, nullptr);
}

}  // namespace ckpt
