// Which failures of AWS requests are transient, and how long to wait before retrying them.
#pragma once

#include <chrono>
#include <string>

#include "storage/s3/http.h"

namespace ckpt::s3 {

/// The <Error> document of an S3 or STS response.
struct ServiceError {
  std::string code{};  ///< Empty if the body is no such document.
  std::string message{};
  std::string region{};  ///< The bucket's region, if the request was signed for another one.
};

/// Parses the body whatever the status is, because S3 can report an error with status 200.
ServiceError parse_service_error(const HttpResponse& response);

/// Whether the same request may succeed later.
bool is_transient_failure(const HttpResponse& response, const ServiceError& error);

/// Exponential backoff with full jitter for the attempts of one request.
class Backoff {
 public:
  /// Sleeps and returns true, unless the attempts or the call's timeout are used up. An unreachable
  /// endpoint gets fewer attempts, since it is usually misconfigured.
  bool wait_before_retry(const HttpResponse& failed_response);

  [[nodiscard]] int get_attempt_count() const { return attempt_count_; }

 private:
  int attempt_count_ = 1;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace ckpt::s3
