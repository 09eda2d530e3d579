#include "storage/s3/credentials.h"

#include <algorithm>
#include <mutex>

#include "base/cancellation.h"
#include "base/per_process.h"
#include "base/throw_error.h"
#include "storage/s3/credential_providers.h"

namespace ckpt::s3 {
namespace {

using SystemClock = std::chrono::system_clock;

constexpr SystemClock::duration kRefreshMargin = std::chrono::minutes(10);

struct CachedCredentials {
  std::timed_mutex mutex;
  std::optional<Credentials> credentials;
  SystemClock::time_point refresh_time;

  /// Locks `mutex`. The wait can be cancelled, since the holder may be waiting for a slow provider.
  std::unique_lock<std::timed_mutex> lock() {
    std::unique_lock lock(mutex, std::defer_lock);
    while (!lock.try_lock_for(std::chrono::milliseconds(50))) poll_cancellation();
    return lock;
  }

  void schedule_refresh() {
    const auto now = SystemClock::now();
    refresh_time = SystemClock::time_point::max();
    if (!credentials->expiration) return;
    refresh_time =
        *credentials->expiration - std::min(kRefreshMargin, (*credentials->expiration - now) / 2);
  }

  void reload(const AwsConfig& config) {
    Credentials loaded = load_credentials(config);
    // An instance metadata service that does not respond looks like one that does not exist.
    if (loaded.access_key_id.empty() && credentials && credentials->expiration) {
      throw_error(ErrorCode::kIo, "cannot renew the AWS credentials from {}: it returned none.",
                  credentials->source);
    }
    credentials = std::move(loaded);
    schedule_refresh();
  }
};

CachedCredentials& get_cache_entry(const AwsConfig& config) {
  struct Cache {
    std::mutex mutex;
    std::map<AwsConfig, CachedCredentials> entries;
  };
  auto& cache = get_process_singleton<Cache>();
  const std::lock_guard lock(cache.mutex);
  return cache.entries[config];
}

}  // namespace

Credentials get_credentials(const AwsConfig& config) {
  CachedCredentials& entry = get_cache_entry(config);
  const auto lock = entry.lock();
  if (!entry.credentials || SystemClock::now() >= entry.refresh_time) {
    try {
      entry.reload(config);
    } catch (const Error& error) {
      // A provider's outage does not matter until the current credentials expire.
      if (error.code() != ErrorCode::kIo || !entry.credentials ||
          SystemClock::now() >= entry.credentials->expiration) {
        throw;
      }
      entry.schedule_refresh();
    }
  }
  return *entry.credentials;
}

bool refresh_credentials(const AwsConfig& config, const Credentials& rejected) {
  CachedCredentials& entry = get_cache_entry(config);
  const auto lock = entry.lock();
  const auto is_rejected = [&] {
    return entry.credentials->access_key_id == rejected.access_key_id &&
           entry.credentials->secret_access_key == rejected.secret_access_key &&
           entry.credentials->session_token == rejected.session_token;
  };
  // The profile files are read again, because tools such as `aws sso login` rewrite them.
  if (!entry.credentials || is_rejected()) {
    const AwsConfig current = AwsConfig::read();
    // The program may have switched to another server, whose credentials must not go to this one.
    entry.reload(current.get_endpoint_url("s3") == config.get_endpoint_url("s3") ? current
                                                                                 : config);
  }
  return !is_rejected();
}

}  // namespace ckpt::s3
