// HTTP requests through libcurl, which is loaded on first use.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace ckpt::s3 {

struct Credentials {
  std::string access_key_id{};  ///< Empty for anonymous access.
  std::string secret_access_key{};
  std::string session_token{};
  std::optional<std::chrono::sys_seconds> expiration{};
  std::string source{};  ///< Where they come from, for error messages.
};

/// The inputs of AWS Signature Version 4.
struct Signature {
  std::string service;
  std::string region;
  Credentials credentials;
};

struct HttpRequest {
  std::string method = "GET";
  std::string url{};
  std::vector<std::string> headers{};  ///< "Name: value"
  std::span<const std::byte> body{};
  /// Receives the body of a 2xx response. If it is empty, HttpResponse::body does.
  std::span<std::byte> destination{};
  std::optional<Signature> signature{};
  std::string ca_bundle{};  ///< Empty for the system's.
  bool bypass_proxy = false;
  /// The limit for connecting, and for any period in which no byte is transferred.
  std::chrono::seconds stall_timeout{30};
};

enum class TransportError {
  kNone,
  kUnreachable,  ///< No connection was made, so the server has not seen the request.
  kCertificate,
  kInterrupted,  ///< The server may have executed the request.
};

struct HttpResponse {
  TransportError transport_error = TransportError::kNone;
  std::string transport_message{};
  int status = 0;
  std::map<std::string, std::string> headers{};  ///< By lower-case name.
  std::string body{};
  int64_t received_bytes = 0;  ///< Written to HttpRequest::destination.

  [[nodiscard]] bool is_success() const {
    return transport_error == TransportError::kNone && status / 100 == 2;
  }
  /// Returns an empty string if the header is absent.
  [[nodiscard]] std::string get_header(const std::string& name) const {
    const auto iterator = headers.find(name);
    return iterator != headers.end() ? iterator->second : "";
  }
};

/// Sends `request` once, on a pooled connection, and follows no redirect. Thread-safe, and safe in
/// a forked child. Throws only what poll_cancellation() throws, or if libcurl cannot be loaded.
HttpResponse send_request(const HttpRequest& request);

std::string_view trim_whitespace(std::string_view text);

/// Percent-encodes all but the unreserved characters of RFC 3986.
std::string encode_url_component(std::string_view text);
std::string decode_url_component(std::string_view text);

/// Returns the host of `url` without its port, or an empty string if `url` is not a valid HTTP or
/// HTTPS URL or contains a user name.
std::string get_url_host(const std::string& url);

}  // namespace ckpt::s3
