// Signed requests to one S3 bucket, with retries, credential refresh and region redirects.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "storage/s3/aws_config.h"
#include "storage/s3/http.h"
#include "storage/s3/retry.h"

namespace ckpt::s3 {

struct Request {
  std::string_view action;  ///< Completes the error message "cannot ... <URI>", such as "read".
  std::string method = "GET";
  std::string key{};
  std::map<std::string, std::string> query{};
  std::vector<std::string> headers{};
  std::span<const std::byte> body{};
  std::span<std::byte> destination{};
  /// The S3 error codes that are returned in Response::error instead of thrown.
  std::vector<std::string_view> expected_errors{};
  /// Called before a transient failure is retried. If it returns false, that failure is returned.
  std::function<bool()> should_retry{};
};

struct Response {
  HttpResponse http;
  ServiceError error;
};

/// Thread-safe.
class Client {
 public:
  /// `config` must outlive this. Throws kInvalid for an invalid bucket name or endpoint.
  Client(const AwsConfig& config, std::string bucket);

  /// Throws kIo, naming the cause, unless the response is a success or an expected error.
  [[nodiscard]] Response execute(const Request& request) const;

 private:
  [[nodiscard]] std::string format_bucket_url(const std::string& region) const;
  [[nodiscard]] HttpRequest build_http_request(const Request& request, const std::string& region,
                                               const Credentials& credentials) const;
  [[nodiscard]] std::string explain_failure(const Response& response, const std::string& region,
                                            const Credentials& credentials) const;

  const AwsConfig& config_;
  std::string bucket_;
  std::string endpoint_url_;  // Empty for AWS's own endpoints.
};

/// Percent-encodes each segment of `key`, and keeps the slashes.
std::string encode_key(const std::string& key);

}  // namespace ckpt::s3
