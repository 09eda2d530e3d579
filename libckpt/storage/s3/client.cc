#include "storage/s3/client.h"

#include <algorithm>
#include <mutex>
#include <ranges>
#include <utility>

#include "base/cancellation.h"
#include "base/per_process.h"
#include "base/strings.h"
#include "base/throw_error.h"
#include "storage/s3/credentials.h"

namespace ckpt::s3 {
namespace {

constexpr int kMaxRegionRedirects = 2;
constexpr int kMaxCredentialRefreshes = 2;
constexpr double kMaxStallSeconds = 30;

/// The regions that redirects have named, by endpoint URL and bucket.
struct BucketRegions {
  std::mutex mutex;
  std::map<std::pair<std::string, std::string>, std::string> regions;
};

bool is_expired_credentials_error(const ServiceError& error) {
  return error.code == "ExpiredToken" || error.code == "TokenRefreshRequired" ||
         error.code == "InvalidToken" || error.code == "InvalidTokenId";
}

bool is_invalid_key_error(const ServiceError& error) {
  return error.code == "InvalidAccessKeyId" || error.code == "SignatureDoesNotMatch";
}

/// Returns the bucket's region if `response` rejects the request for having another one.
std::string find_redirect_region(const Response& response) {
  if (response.http.status / 100 != 3 && response.http.status != 400) return {};
  std::string region = response.http.get_header("x-amz-bucket-region");
  if (region.empty()) region = response.error.region;
  return is_valid_region(region) ? region : "";
}

}  // namespace

std::string encode_key(const std::string& key) {
  const auto encode_segment = [](const auto& segment) {
    return encode_url_component(std::string_view(segment));
  };
  return std::views::split(key, '/') | std::views::transform(encode_segment) |
         std::views::join_with('/') | std::ranges::to<std::string>();
}

Client::Client(const AwsConfig& config, std::string bucket)
    : config_(config), bucket_(std::move(bucket)), endpoint_url_(config_.get_endpoint_url("s3")) {
  if (bucket_.empty() || encode_url_component(bucket_) != bucket_ || bucket_.starts_with('.')) {
    // The name is not quoted, because "key:secret@bucket" is a likely mistake.
    throw_error(ErrorCode::kInvalid,
                "the bucket name in an s3:// path may have only letters, digits, dots, hyphens and "
                "underscores. Write s3://bucket/key; set the server in AWS_ENDPOINT_URL.");
  }
}

std::string Client::format_bucket_url(const std::string& region) const {
  const std::string style = config_.get_value({}, "s3.addressing_style");
  const std::string url =
      endpoint_url_.empty() ? "https://" + format_aws_host("s3", region) : endpoint_url_;
  // A wildcard certificate does not match a bucket name with dots.
  const bool is_dns_label =
      bucket_ == to_lower_case(bucket_) && bucket_.find_first_of("._~") == std::string::npos;
  if (is_dns_label && (style == "virtual" || (endpoint_url_.empty() && style != "path"))) {
    return std::string(url).insert(url.find("://") + 3, bucket_ + ".");
  }
  return fmt::format("{}/{}", url, bucket_);
}

// libcurl 7.88 signs the URL as it is, so it must be canonical: encoded, with a sorted query in
// which every parameter has an equals sign.
HttpRequest Client::build_http_request(const Request& request, const std::string& region,
                                       const Credentials& credentials) const {
  const double stall_seconds = std::clamp(get_call_timeout().count(), 1.0, kMaxStallSeconds);
  HttpRequest http{.method = request.method,
                   .url = fmt::format("{}/{}", format_bucket_url(region), encode_key(request.key)),
                   .headers = request.headers,
                   .body = request.body,
                   .destination = request.destination,
                   .ca_bundle = config_.get_ca_bundle(),
                   .stall_timeout = std::chrono::seconds(static_cast<int>(stall_seconds))};
  char separator = '?';
  for (const auto& [name, value] : request.query) {
    http.url +=
        fmt::format("{}{}={}", std::exchange(separator, '&'), name, encode_url_component(value));
  }
  if (request.method == "PUT" || request.method == "POST") {
    http.headers.emplace_back("Content-Type: application/octet-stream");
  }
  if (!credentials.access_key_id.empty()) {
    http.headers.emplace_back("x-amz-content-sha256: UNSIGNED-PAYLOAD");
    http.signature = {"s3", region, credentials};
  }
  return http;
}

std::string Client::explain_failure(const Response& response, const std::string& region,
                                    const Credentials& credentials) const {
  const HttpResponse& http = response.http;
  const ServiceError& error = response.error;
  const std::string url = escape_string(format_bucket_url(region));
  const std::string code =
      error.code.empty() ? fmt::format("HTTP status {}", http.status) : escape_string(error.code);
  if (http.transport_error == TransportError::kCertificate) {
    return fmt::format(
        "the TLS certificate of {} cannot be verified ({}). For a private certificate authority, "
        "set AWS_CA_BUNDLE to its PEM file.",
        url, http.transport_message);
  }
  if (http.transport_error != TransportError::kNone) {
    return fmt::format(
        "the endpoint {} is unreachable ({}). Check AWS_ENDPOINT_URL, the proxy settings and the "
        "network.",
        url, http.transport_message);
  }
  if (error.code == "NoSuchBucket") {
    return fmt::format("the bucket {} does not exist at {}. Create it, or correct the path.",
                       quote_string(bucket_), url);
  }
  if (is_expired_credentials_error(error)) {
    return fmt::format("the credentials from {} have expired or are invalid ({}). Renew them.",
                       credentials.source, code);
  }
  if (is_invalid_key_error(error)) {
    return fmt::format("access is denied: {} does not accept the keys from {} ({}). Check them.",
                       url, credentials.source, code);
  }
  if (error.code == "RequestTimeTooSkewed") {
    return "this host's clock differs too much from the server's. Synchronize it.";
  }
  if ((http.status == 401 || http.status == 403) && credentials.access_key_id.empty()) {
    return "access is denied, and no AWS credentials were found. Set AWS_ACCESS_KEY_ID and "
           "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE.";
  }
  if (http.status == 401 || http.status == 403) {
    return fmt::format(
        "access is denied ({}) for the credentials from {}. Reading needs s3:ListBucket and "
        "s3:GetObject; saving also needs s3:PutObject, s3:DeleteObject and "
        "s3:AbortMultipartUpload.",
        code, credentials.source);
  }
  // A server may echo request headers in its message.
  const bool has_secret = !credentials.session_token.empty() &&
                          error.message.contains(credentials.session_token.substr(0, 16));
  return fmt::format("{} answered with {}{}", url, code,
                     error.message.empty() || has_secret
                         ? "."
                         : ": " + quote_string(error.message.substr(0, 300)));
}

Response Client::execute(const Request& request) const {
  auto& known_regions = get_process_singleton<BucketRegions>();
  std::string region = [&] {
    const std::lock_guard lock(known_regions.mutex);
    const auto iterator = known_regions.regions.find({endpoint_url_, bucket_});
    return iterator != known_regions.regions.end() ? iterator->second : config_.get_region();
  }();
  Response response;
  Backoff backoff;
  for (int redirect_count = 0, refresh_count = 0;;) {
    const Credentials credentials = get_credentials(config_);
    response.http = send_request(build_http_request(request, region, credentials));
    // The body of a successful GET is data, even if it looks like an error document.
    response.error = request.method == "GET" && response.http.is_success()
                         ? ServiceError{}
                         : parse_service_error(response.http);
    if (response.http.is_success() && response.error.code.empty()) return response;
    if (std::ranges::contains(request.expected_errors, response.error.code)) return response;

    // The Location header is ignored, so that credentials never go to a host that a response names.
    if (std::string redirect_region = find_redirect_region(response);
        !redirect_region.empty() && redirect_region != region &&
        ++redirect_count <= kMaxRegionRedirects) {
      const std::lock_guard lock(known_regions.mutex);
      known_regions.regions[{endpoint_url_, bucket_}] = region = std::move(redirect_region);
      continue;
    }
    if ((is_expired_credentials_error(response.error) || is_invalid_key_error(response.error) ||
         credentials.access_key_id.empty()) &&
        response.http.status / 100 == 4 && ++refresh_count <= kMaxCredentialRefreshes &&
        refresh_credentials(config_, credentials)) {
      continue;
    }
    if (!is_transient_failure(response.http, response.error) ||
        !backoff.wait_before_retry(response.http)) {
      const int attempt_count = backoff.get_attempt_count();
      throw_error(ErrorCode::kIo, "cannot {} {}{}: {}", request.action,
                  quote_string(fmt::format(
                      "s3://{}/{}", bucket_,
                      request.query.contains("prefix") ? request.query.at("prefix") : request.key)),
                  attempt_count > 1 ? fmt::format(" after {} attempts", attempt_count) : "",
                  explain_failure(response, region, credentials));
    }
    if (request.should_retry && !request.should_retry()) return response;
  }
}

}  // namespace ckpt::s3
