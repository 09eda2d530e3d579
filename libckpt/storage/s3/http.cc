#include "storage/s3/http.h"

#include <curl/curl.h>
#include <fcntl.h>

#include <algorithm>
#include <cstring>
#include <exception>
#include <filesystem>
#include <memory>
#include <mutex>

#include "base/cancellation.h"
#include "base/environment.h"
#include "base/per_process.h"
#include "base/shared_library.h"
#include "base/strings.h"
#include "base/throw_error.h"

namespace ckpt::s3 {
namespace {

// clang-format off
#define CKPT_CURL_FUNCTIONS(X)                                                                   \
  X(curl_global_init) X(curl_free) X(curl_slist_append) X(curl_slist_free_all)                   \
  X(curl_easy_init) X(curl_easy_cleanup) X(curl_easy_reset) X(curl_easy_setopt)                  \
  X(curl_easy_getinfo) X(curl_easy_perform) X(curl_easy_strerror) X(curl_easy_escape)            \
  X(curl_easy_unescape) X(curl_url) X(curl_url_set) X(curl_url_get) X(curl_url_cleanup)
// clang-format on

struct CurlApi {
#define CKPT_DECLARE(name) decltype(&::name) name;  // NOLINT(bugprone-macro-parentheses)
  CKPT_CURL_FUNCTIONS(CKPT_DECLARE)
#undef CKPT_DECLARE
};

const CurlApi& get_curl() {
  static const CurlApi api = [] {
    const SharedLibrary library(CKPT_CURL, "s3:// paths");
    CurlApi loaded{};
#define CKPT_LOAD(name) \
  loaded.name = reinterpret_cast<decltype(&::name)>(library.get_symbol(#name));
    CKPT_CURL_FUNCTIONS(CKPT_LOAD)
#undef CKPT_LOAD
    loaded.curl_global_init(CURL_GLOBAL_DEFAULT);
    return loaded;
  }();
  return api;
}

constexpr size_t kMaxResponseBodyBytes = 64 << 20;
constexpr long kTransferBufferBytes = 512 << 10;
constexpr auto kCancellationPollInterval = std::chrono::milliseconds(50);

/// Idle handles, each with its open connection. A forked child starts with an empty pool.
struct HandlePool {
  std::mutex mutex;
  std::vector<CURL*> handles;
};

struct ReturnToPool {
  void operator()(CURL* handle) const {
    get_curl().curl_easy_reset(handle);
    auto& pool = get_process_singleton<HandlePool>();
    const std::lock_guard lock(pool.mutex);
    pool.handles.push_back(handle);
  }
};

std::unique_ptr<CURL, ReturnToPool> acquire_handle() {
  const CurlApi& curl = get_curl();
  auto& pool = get_process_singleton<HandlePool>();
  const std::lock_guard lock(pool.mutex);
  if (pool.handles.empty()) return {curl.curl_easy_init(), {}};
  CURL* handle = pool.handles.back();
  pool.handles.pop_back();
  return {handle, {}};
}

/// The state that libcurl's callbacks share during one request.
struct Transfer {
  CURL* handle;
  std::span<std::byte> destination;
  HttpResponse response{};
  std::exception_ptr cancellation{};
  std::chrono::steady_clock::time_point next_poll{};

  [[nodiscard]] int get_status() const {
    long status = 0;
    get_curl().curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &status);
    return static_cast<int>(status);
  }
};

size_t receive_body(char* data, size_t /*item_size*/, size_t size, Transfer* transfer) {
  HttpResponse& response = transfer->response;
  if (transfer->destination.empty() || transfer->get_status() / 100 != 2) {
    if (response.body.size() + size > kMaxResponseBodyBytes) return 0;
    response.body.append(data, size);
  } else {
    if (response.received_bytes + size > transfer->destination.size()) return 0;
    std::memcpy(transfer->destination.data() + response.received_bytes, data, size);
    response.received_bytes += static_cast<int64_t>(size);
  }
  return size;
}

size_t receive_header(char* data, size_t /*item_size*/, size_t size, Transfer* transfer) {
  const std::string_view line(data, size);
  if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
    transfer->response.headers[to_lower_case(line.substr(0, colon))] =
        trim_whitespace(line.substr(colon + 1));
  }
  return size;
}

int poll_transfer(Transfer* transfer, curl_off_t /*download_total*/, curl_off_t /*downloaded*/,
                  curl_off_t /*upload_total*/, curl_off_t /*uploaded*/) {
  const auto now = std::chrono::steady_clock::now();
  if (now < transfer->next_poll) return 0;
  transfer->next_poll = now + kCancellationPollInterval;
  try {
    poll_cancellation();
    return 0;
  } catch (...) {
    transfer->cancellation = std::current_exception();
    return 1;
  }
}

int set_close_on_exec(void* /*context*/, curl_socket_t socket, curlsocktype /*purpose*/) {
  fcntl(socket, F_SETFD, FD_CLOEXEC);
  return CURL_SOCKOPT_OK;
}

TransportError classify_curl_code(CURLcode code) {
  switch (code) {
    case CURLE_OK:
      return TransportError::kNone;
    case CURLE_COULDNT_CONNECT:
    case CURLE_COULDNT_RESOLVE_HOST:
    case CURLE_COULDNT_RESOLVE_PROXY:
      return TransportError::kUnreachable;
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
      return TransportError::kCertificate;
    default:
      return TransportError::kInterrupted;
  }
}

std::string find_ca_bundle(const HttpRequest& request) {
  // A wheel contains Debian's libcurl, whose default bundle does not exist on Red Hat systems.
  constexpr const char* kRedHatBundle = "/etc/pki/tls/certs/ca-bundle.crt";
  if (!request.ca_bundle.empty()) return request.ca_bundle;
  std::error_code error;
  return std::filesystem::exists(kRedHatBundle, error) ? kRedHatBundle : "";
}

}  // namespace

HttpResponse send_request(const HttpRequest& request) {
  const CurlApi& curl = get_curl();
  const std::unique_ptr<CURL, ReturnToPool> handle = acquire_handle();
  const auto set_option = [&](CURLoption option, auto value) {
    const CURLcode code = curl.curl_easy_setopt(handle.get(), option, value);
    if (code == CURLE_OK) return;
    throw_error(ErrorCode::kIo, "libcurl rejects option {}: {}. Install libcurl 7.88 or later.",
                static_cast<int>(option), curl.curl_easy_strerror(code));
  };
  std::unique_ptr<curl_slist, decltype(curl.curl_slist_free_all)> headers(nullptr,
                                                                          curl.curl_slist_free_all);
  const auto add_header = [&](const std::string& header) {
    headers.reset(curl.curl_slist_append(headers.release(), header.c_str()));
  };
  std::ranges::for_each(request.headers, add_header);

  set_option(CURLOPT_URL, request.url.c_str());
  set_option(CURLOPT_PROTOCOLS_STR, "http,https");
  set_option(CURLOPT_PATH_AS_IS, 1L);
  set_option(CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_1_1});
  set_option(CURLOPT_USERAGENT, "libckpt");
  if (request.method == "HEAD") {
    set_option(CURLOPT_NOBODY, 1L);
  } else {
    set_option(CURLOPT_CUSTOMREQUEST, request.method.c_str());
  }
  if (request.method == "PUT" || request.method == "POST") {
    set_option(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(request.body.size()));
    set_option(CURLOPT_POSTFIELDS,
               request.body.empty() ? "" : reinterpret_cast<const char*>(request.body.data()));
    // libcurl 7.88 signs a suppressed Expect header incorrectly, so only the wait is disabled.
    set_option(CURLOPT_EXPECT_100_TIMEOUT_MS, 0L);
  }
  if (request.signature) {
    const auto& [service, region, credentials] = *request.signature;
    set_option(CURLOPT_AWS_SIGV4, fmt::format("aws:amz:{}:{}", region, service).c_str());
    set_option(CURLOPT_USERNAME, credentials.access_key_id.c_str());
    set_option(CURLOPT_PASSWORD, credentials.secret_access_key.c_str());
    if (!credentials.session_token.empty()) {
      add_header("x-amz-security-token: " + credentials.session_token);
    }
  }
  set_option(CURLOPT_HTTPHEADER, headers.get());

  if (const std::string bundle = find_ca_bundle(request); !bundle.empty()) {
    set_option(CURLOPT_CAINFO, bundle.c_str());
    set_option(CURLOPT_CAPATH, static_cast<const char*>(nullptr));
  }
  if (request.bypass_proxy) {
    set_option(CURLOPT_NOPROXY, "*");
  } else if (request.url.starts_with("http:") && get_env_string("http_proxy").empty()) {
    // AWS's own clients read HTTP_PROXY; libcurl reads only the lower-case name.
    if (const std::string proxy = get_env_string("HTTP_PROXY"); !proxy.empty()) {
      set_option(CURLOPT_PROXY, proxy.c_str());
    }
  }

  Transfer transfer{handle.get(), request.destination};
  const auto stall_seconds = static_cast<long>(request.stall_timeout.count());
  set_option(CURLOPT_CONNECTTIMEOUT, stall_seconds);
  set_option(CURLOPT_LOW_SPEED_TIME, stall_seconds);
  set_option(CURLOPT_LOW_SPEED_LIMIT, 1L);
  set_option(CURLOPT_NOSIGNAL, 1L);
  set_option(CURLOPT_BUFFERSIZE, kTransferBufferBytes);
  set_option(CURLOPT_UPLOAD_BUFFERSIZE, kTransferBufferBytes);
  set_option(CURLOPT_SOCKOPTFUNCTION, set_close_on_exec);
  set_option(CURLOPT_WRITEFUNCTION, receive_body);
  set_option(CURLOPT_WRITEDATA, &transfer);
  set_option(CURLOPT_HEADERFUNCTION, receive_header);
  set_option(CURLOPT_HEADERDATA, &transfer);
  set_option(CURLOPT_XFERINFOFUNCTION, poll_transfer);
  set_option(CURLOPT_XFERINFODATA, &transfer);
  set_option(CURLOPT_NOPROGRESS, 0L);

  const CURLcode code = curl.curl_easy_perform(handle.get());
  if (transfer.cancellation) std::rethrow_exception(transfer.cancellation);
  transfer.response.status = transfer.get_status();
  transfer.response.transport_error = classify_curl_code(code);
  // Unlike CURLOPT_ERRORBUFFER, this text never contains a URL, such as a proxy's with its
  // password.
  if (code != CURLE_OK) transfer.response.transport_message = curl.curl_easy_strerror(code);
  return std::move(transfer.response);
}

std::string_view trim_whitespace(std::string_view text) {
  constexpr std::string_view kWhitespace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kWhitespace), text.size()));
  return text.substr(0, text.find_last_not_of(kWhitespace) + 1);
}

std::string encode_url_component(std::string_view text) {
  if (text.empty()) return {};  // To libcurl, a length of 0 means a NUL-terminated string.
  const CurlApi& curl = get_curl();
  const std::unique_ptr<char, decltype(curl.curl_free)> encoded(
      curl.curl_easy_escape(nullptr, text.data(), static_cast<int>(text.size())), curl.curl_free);
  return encoded.get();
}

std::string decode_url_component(std::string_view text) {
  if (text.empty()) return {};
  const CurlApi& curl = get_curl();
  int size = 0;
  const std::unique_ptr<char, decltype(curl.curl_free)> decoded(
      curl.curl_easy_unescape(nullptr, text.data(), static_cast<int>(text.size()), &size),
      curl.curl_free);
  return {decoded.get(), static_cast<size_t>(size)};
}

std::string get_url_host(const std::string& url) {
  const CurlApi& curl = get_curl();
  const std::unique_ptr<CURLU, decltype(curl.curl_url_cleanup)> parsed(curl.curl_url(),
                                                                       curl.curl_url_cleanup);
  char* host = nullptr;
  if ((!url.starts_with("http://") && !url.starts_with("https://")) ||
      curl.curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), CURLU_DISALLOW_USER) !=
          CURLUE_OK ||
      curl.curl_url_get(parsed.get(), CURLUPART_HOST, &host, 0) != CURLUE_OK) {
    return {};
  }
  return std::unique_ptr<char, decltype(curl.curl_free)>(host, curl.curl_free).get();
}

}  // namespace ckpt::s3
