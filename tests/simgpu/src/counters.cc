// Counts of driver calls, for tests.
#include <map>

#include "sim.h"

namespace {

auto& call_counts = *new std::map<std::string, int>;

}  // namespace

void simgpu::count_call(const char* category) { ++call_counts[category]; }

/// `category` is "copy" for calls that copy memory, or "stream" for calls that create a stream.
extern "C" int simgpuGetCallCount(const char* category) {
  const std::lock_guard lock(simgpu::state_mutex);
  return call_counts[category];
}
