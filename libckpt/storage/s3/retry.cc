#include "storage/s3/retry.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <pugixml.hpp>
#include <random>
#include <thread>

#include "base/cancellation.h"

namespace ckpt::s3 {
namespace {

using Duration = std::chrono::duration<double>;

// The mean total wait is 3 s for an unreachable endpoint, and 2 minutes for other failures.
constexpr int kMaxUnreachableAttempts = 8;
constexpr int kMaxAttempts = 20;
constexpr Duration kFirstDelay{0.05};
constexpr Duration kMaxDelay{20};
constexpr Duration kSleepInterval{0.05};

}  // namespace

ServiceError parse_service_error(const HttpResponse& response) {
  pugi::xml_document document;
  if (!response.body.contains("<Error")) return {};
  document.load_buffer(response.body.data(), response.body.size());
  pugi::xml_node error = document.child("Error");
  if (!error) error = document.child("ErrorResponse").child("Error");
  return {error.child_value("Code"), error.child_value("Message"), error.child_value("Region")};
}

bool is_transient_failure(const HttpResponse& response, const ServiceError& error) {
  if (response.transport_error != TransportError::kNone) {
    return response.transport_error != TransportError::kCertificate;
  }
  constexpr std::array kStatuses{408, 429, 500, 502, 503, 504};
  // The last three mean that the body was corrupted in transit.
  constexpr auto kCodes = std::to_array<std::string_view>(
      {"InternalError", "SlowDown", "ServiceUnavailable", "RequestTimeout", "Throttling",
       "OperationAborted", "ConditionalRequestConflict", "IDPCommunicationError", "IncompleteBody",
       "BadDigest", "XAmzContentChecksumMismatch"});
  return std::ranges::contains(kStatuses, response.status) ||
         std::ranges::contains(kCodes, error.code);
}

bool Backoff::wait_before_retry(const HttpResponse& failed_response) {
  const bool is_unreachable = failed_response.transport_error == TransportError::kUnreachable;
  if (attempt_count_ >= (is_unreachable ? kMaxUnreachableAttempts : kMaxAttempts)) return false;
  std::random_device random;
  const Duration limit = std::min(kMaxDelay, kFirstDelay * std::exp2(attempt_count_ - 1));
  const auto retry_time =
      std::chrono::steady_clock::now() + limit * std::uniform_real_distribution<>()(random);
  if (retry_time - start_ >= get_call_timeout()) return false;
  for (auto now = std::chrono::steady_clock::now(); now < retry_time;
       now = std::chrono::steady_clock::now()) {
    poll_cancellation();
    std::this_thread::sleep_for(std::min<Duration>(kSleepInterval, retry_time - now));
  }
  ++attempt_count_;
  return true;
}

}  // namespace ckpt::s3
