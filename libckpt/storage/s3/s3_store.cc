#include "storage/s3/s3_store.h"

#include <algorithm>
#include <atomic>
#include <charconv>
#include <mutex>
#include <pugixml.hpp>
#include <sstream>

#include "base/nonce.h"
#include "base/parallel.h"
#include "base/per_process.h"
#include "base/strings.h"
#include "base/throw_error.h"
#include "codec/crc32.h"
#include "storage/object/object_storage.h"
#include "storage/s3/client.h"

namespace ckpt::s3 {
namespace {

// AWS serves under 100 MB/s per connection with 30 ms of latency, so dozens must be in flight.
constexpr StorageLimits kLimits{
    .request_bytes = 8 << 20, .concurrency = 32, .sequential_writes = true};

/// Object metadata that identifies the multipart upload which created the object.
constexpr const char* kUploadNonceHeader = "x-amz-meta-libckpt-upload";

/// Splits at the first `separator`, which neither result includes.
std::pair<std::string, std::string> split_pair(const std::string& text, char separator) {
  const size_t index = std::min(text.find(separator), text.size());
  return {text.substr(0, index), text.substr(std::min(index + 1, text.size()))};
}

/// The big-endian CRC32 of `bytes` in Base64.
std::string format_checksum(std::span<const std::byte> bytes) {
  constexpr std::string_view kDigits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  const uint64_t padded_crc = uint64_t{compute_crc32(bytes)} << 4;
  std::string text;
  for (int shift = 30; shift >= 0; shift -= 6) text += kDigits[padded_crc >> shift & 63];
  return text + "==";
}

std::optional<std::chrono::sys_seconds> parse_http_date(const std::string& text) {
  std::chrono::sys_seconds time;
  std::istringstream stream(text);
  stream.imbue(std::locale::classic());
  if (!std::chrono::from_stream(stream, "%a, %d %b %Y %T", time)) return std::nullopt;
  return time;
}

/// Listings encode keys as form values, in which a plus sign is a space.
std::string decode_listed_key(std::string key) {
  std::ranges::replace(key, '+', ' ');
  return decode_url_component(key);
}

[[noreturn]] void throw_invalid_response(std::string_view action, const std::string& key) {
  throw_error(
      ErrorCode::kIo,
      "cannot {} {}: the server's response does not follow the S3 API. Check that AWS_ENDPOINT_URL "
      "is the server's API address, not its web console.",
      action, quote_string("s3://" + key));
}

class S3Store final : public ObjectStore {
 public:
  explicit S3Store(AwsConfig config)
      : config_(std::move(config)),
        sends_checksums_(to_lower_case(config_.get_value("AWS_REQUEST_CHECKSUM_CALCULATION",
                                                         "request_checksum_calculation")) !=
                         "when_required") {}

  [[nodiscard]] StorageLimits get_limits() const override { return kLimits; }

  std::optional<ObjectInfo> head_object(const std::string& key) override {
    const std::optional<HttpResponse> response = fetch_headers(key);
    if (!response) return std::nullopt;
    ObjectInfo info{.etag = response->get_header("etag")};
    const std::string size = response->status == 206
                                 ? split_pair(response->get_header("content-range"), '/').second
                                 : response->get_header("content-length");
    if (std::from_chars(size.data(), size.data() + size.size(), info.size).ec != std::errc() ||
        info.size < 0 || info.etag.empty()) {
      throw_invalid_response("read", key);
    }
    const auto now = parse_http_date(response->get_header("date"));
    const auto modification_time = parse_http_date(response->get_header("last-modified"));
    if (now && modification_time) info.age = *now - *modification_time;
    return info;
  }

  bool get_range(const std::string& key, const std::string& etag, int64_t offset,
                 std::span<std::byte> buffer) override {
    const Response response = execute(
        key,
        {.action = "read",
         .headers = {fmt::format("Range: bytes={}-{}", offset, offset + std::ssize(buffer) - 1),
                     "If-Match: " + etag},
         .destination = buffer,
         .expected_errors = {"NoSuchKey", "PreconditionFailed", "InvalidRange"}});
    if (!response.error.code.empty() || response.http.get_header("etag") != etag) return false;
    if (response.http.received_bytes != std::ssize(buffer)) throw_invalid_response("read", key);
    return true;
  }

  ObjectListing list_objects(const std::string& prefix, bool recursive) override {
    const auto [bucket, key_prefix] = split_pair(prefix, '/');
    Request request{
        .action = "list",
        .query = {{"encoding-type", "url"}, {"list-type", "2"}, {"prefix", key_prefix}}};
    if (!recursive) request.query["delimiter"] = "/";
    ObjectListing listing;
    for (pugi::xml_document document;;) {
      const pugi::xml_node page =
          parse_result(execute(bucket, request), "ListBucketResult", prefix, document);
      const auto get_full_key = [&](const char* text) {
        return bucket + "/" + (page.child("EncodingType") ? decode_listed_key(text) : text);
      };
      for (const pugi::xml_node entry : page.children("Contents")) {
        listing.keys.push_back(get_full_key(entry.child_value("Key")));
      }
      for (const pugi::xml_node entry : page.children("CommonPrefixes")) {
        listing.prefixes.push_back(get_full_key(entry.child_value("Prefix")));
      }
      if (!page.child("IsTruncated").text().as_bool()) return listing;
      const std::string token = page.child_value("NextContinuationToken");
      if (std::exchange(request.query["continuation-token"], token) == token) {
        throw_invalid_response("list", prefix);
      }
    }
  }

  std::optional<std::string> put_object(const std::string& key, std::span<const std::byte> bytes,
                                        const Precondition& precondition) override {
    Request request{.action = "write", .method = "PUT", .body = bytes};
    add_precondition(request, precondition);
    if (sends_checksums_)
      request.headers.push_back("x-amz-checksum-crc32: " + format_checksum(bytes));
    const Response response = execute(key, request);
    if (!response.error.code.empty()) return std::nullopt;
    // The first creation is repeated, which must fail now that the object exists.
    if (precondition && precondition->empty() &&
        !get_bucket(split_pair(key, '/').first).has_tested_conditions.exchange(true)) {
      if (const Response repeat = execute(key, request); repeat.error.code.empty()) {
        fmt::print(
            stderr,
            "libckpt: the server of {} ignores conditional writes, so only leases keep two jobs "
            "from saving to one path at once. Give each job its own path.\n",
            quote_string("s3://" + key.substr(0, key.find('/'))));
        return get_etag(repeat, key);
      }
    }
    return get_etag(response, key);
  }

  bool copy_object(const std::string& from, const std::string& to) override {
    const Response response =
        execute(to, {.action = "copy to",
                     .method = "PUT",
                     .headers = {"x-amz-copy-source: /" + encode_key(from)},
                     .expected_errors = {"NoSuchKey", "InvalidRequest", "EntityTooLarge",
                                         "InvalidObjectState", "NotImplemented"}});
    // S3 sends status 200 before it knows the result, so only the body confirms success.
    return response.error.code.empty() && response.http.body.contains("</CopyObjectResult>");
  }

  // Servers disagree on the checksum that a batch request needs, so each key gets its own request.
  void delete_objects(std::span<const std::string> keys) override {
    parallel_for(keys.size(), kLimits.concurrency, {}, [&](size_t index, size_t /*worker*/) {
      execute(keys[index],
              {.action = "delete", .method = "DELETE", .expected_errors = {"NoSuchKey"}});
    });
  }

  // MinIO ignores the condition and other servers reject it, so each attempt also checks it first.
  void delete_object_if_unchanged(const std::string& key, const std::string& etag) override {
    const auto is_unchanged = [&] { return head_object(key).value_or(ObjectInfo()).etag == etag; };
    Request request{.action = "delete",
                    .method = "DELETE",
                    .expected_errors = {"NotImplemented"},
                    .should_retry = is_unchanged};
    add_precondition(request, etag);
    if (is_unchanged() && execute(key, request).error.code == "NotImplemented") {
      request.headers.clear();
      request.expected_errors = {"NoSuchKey"};
      execute(key, request);
    }
  }

  // MultipartUpload::id is "<nonce> <S3's upload ID>".
  MultipartUpload create_upload(const std::string& key) override {
    const std::string nonce = make_nonce();
    Request request{.action = "write",
                    .method = "POST",
                    .query = {{"uploads", ""}},
                    .headers = {fmt::format("{}: {}", kUploadNonceHeader, nonce)}};
    if (sends_checksums_) request.headers.emplace_back("x-amz-checksum-algorithm: CRC32");
    pugi::xml_document document;
    const pugi::xml_node result =
        parse_result(execute(key, request), "InitiateMultipartUploadResult", key, document);
    return {key, nonce + " " + result.child_value("UploadId")};
  }

  // Returns "<ETag> <checksum>", because the completion request must repeat both.
  std::string upload_part(const MultipartUpload& upload, int part_number,
                          std::span<const std::byte> bytes) override {
    Request request = make_upload_request("PUT", upload);
    request.query["partNumber"] = std::to_string(part_number);
    request.body = bytes;
    const std::string checksum = sends_checksums_ ? format_checksum(bytes) : "";
    if (sends_checksums_) request.headers.push_back("x-amz-checksum-crc32: " + checksum);
    return get_etag(execute(upload.key, std::move(request)), upload.key) + " " + checksum;
  }

  bool complete_upload(const MultipartUpload& upload, std::span<const std::string> part_etags,
                       const Precondition& precondition) override {
    const std::string body = format_completion_body(part_etags);
    Request request = make_upload_request("POST", upload);
    request.body = std::as_bytes(std::span(body));
    request.expected_errors = {"NoSuchUpload"};
    add_precondition(request, precondition);
    const Response response = execute(upload.key, std::move(request));
    if (response.error.code.empty()) {
      // S3 sends status 200 before it knows the result, so only the body confirms success.
      pugi::xml_document document;
      parse_result(response, "CompleteMultipartUploadResult", upload.key, document);
      return true;
    }
    // An earlier attempt may have succeeded without a response. libcurl repeats a request by itself
    // if a reused connection breaks.
    const std::optional<HttpResponse> object = fetch_headers(upload.key);
    if (object && object->get_header(kUploadNonceHeader) == split_pair(upload.id, ' ').first)
      return true;
    if (response.error.code != "NoSuchUpload") return false;
    throw_error(
        ErrorCode::kIo,
        "cannot write {}: another writer or a lifecycle rule aborted its multipart upload. Save "
        "again.",
        quote_string("s3://" + upload.key));
  }

  void abort_upload(const MultipartUpload& upload) override {
    Request request = make_upload_request("DELETE", upload);
    request.expected_errors = {"NoSuchUpload"};
    execute(upload.key, std::move(request));
  }

  std::vector<MultipartUpload> list_uploads(const std::string& prefix) override {
    const auto [bucket, key_prefix] = split_pair(prefix, '/');
    Request request{.action = "list the unfinished uploads of",
                    .query = {{"prefix", key_prefix}, {"uploads", ""}}};
    std::vector<MultipartUpload> uploads;
    for (pugi::xml_document document;;) {
      // MinIO matches a prefix only as a complete key, but lists all uploads without one.
      if (is_minio_) request.query.erase("prefix");
      const Response response = execute(bucket, request);
      if (is_minio_ && request.query.contains("prefix")) continue;
      const pugi::xml_node page =
          parse_result(response, "ListMultipartUploadsResult", prefix, document);
      for (const pugi::xml_node entry : page.children("Upload")) {
        if (!std::string_view(entry.child_value("Key")).starts_with(key_prefix)) continue;
        uploads.push_back({bucket + "/" + entry.child_value("Key"),
                           std::string(" ") + entry.child_value("UploadId")});
      }
      if (!page.child("IsTruncated").text().as_bool()) return uploads;
      request.query["key-marker"] = page.child_value("NextKeyMarker");
      const std::string marker = page.child_value("NextUploadIdMarker");
      if (std::exchange(request.query["upload-id-marker"], marker) == marker) return uploads;
    }
  }

 private:
  struct Bucket {
    Bucket(const AwsConfig& config, const std::string& name) : client(config, name) {}

    Client client;
    std::atomic<bool> has_tested_conditions = false;
  };

  Bucket& get_bucket(const std::string& name) const {
    const std::lock_guard lock(buckets_mutex_);
    return buckets_.try_emplace(name, config_, name).first->second;
  }

  /// `full_key` is "bucket/key", or only the bucket.
  Response execute(const std::string& full_key, Request request) const {
    auto [bucket, key] = split_pair(full_key, '/');
    request.key = std::move(key);
    Response response = get_bucket(bucket).client.execute(request);
    if (response.http.get_header("server").starts_with("MinIO")) is_minio_ = true;
    return response;
  }

  /// Requests the first byte, because the response to a HEAD request has no error code.
  [[nodiscard]] std::optional<HttpResponse> fetch_headers(const std::string& key) const {
    if (split_pair(key, '/').second.empty()) return std::nullopt;
    Response response = execute(key, {.action = "read",
                                      .headers = {"Range: bytes=0-0"},
                                      .expected_errors = {"NoSuchKey", "InvalidRange"}});
    if (response.error.code == "InvalidRange") {  // The object is empty.
      response = execute(key, {.action = "read", .expected_errors = {"NoSuchKey"}});
    }
    if (!response.error.code.empty()) return std::nullopt;
    return std::move(response.http);
  }

  static pugi::xml_node parse_result(const Response& response, const char* root_name,
                                     const std::string& key, pugi::xml_document& document) {
    const std::string& body = response.http.body;
    if (!document.load_buffer(body.data(), body.size()) || !document.child(root_name)) {
      throw_invalid_response("access", key);
    }
    return document.child(root_name);
  }

  static std::string get_etag(const Response& response, const std::string& key) {
    std::string etag = response.http.get_header("etag");
    if (etag.empty()) throw_invalid_response("write", key);
    return etag;
  }

  static void add_precondition(Request& request, const Precondition& precondition) {
    if (!precondition) return;
    request.headers.push_back(precondition->empty() ? "If-None-Match: *"
                                                    : "If-Match: " + *precondition);
    request.expected_errors.insert(request.expected_errors.end(),
                                   {"PreconditionFailed", "NoSuchKey"});
  }

  static Request make_upload_request(std::string method, const MultipartUpload& upload) {
    return {.action = "write",
            .method = std::move(method),
            .query = {{"uploadId", split_pair(upload.id, ' ').second}}};
  }

  static std::string format_completion_body(std::span<const std::string> part_etags) {
    pugi::xml_document document;
    pugi::xml_node root = document.append_child("CompleteMultipartUpload");
    root.append_attribute("xmlns") = "http://s3.amazonaws.com/doc/2006-03-01/";
    for (int part_number = 0; const std::string& part_etag : part_etags) {
      const auto [etag, checksum] = split_pair(part_etag, ' ');
      pugi::xml_node part = root.append_child("Part");
      if (!checksum.empty()) part.append_child("ChecksumCRC32").text() = checksum.c_str();
      part.append_child("ETag").text() = etag.c_str();
      part.append_child("PartNumber").text() = ++part_number;
    }
    std::ostringstream body;
    document.save(body, "", pugi::format_raw);
    return std::move(body).str();
  }

  AwsConfig config_;
  bool sends_checksums_;
  mutable std::mutex buckets_mutex_;
  mutable std::map<std::string, Bucket> buckets_;
  mutable std::atomic<bool> is_minio_ = false;
};

}  // namespace

Storage& get_storage() {
  struct Backend {
    explicit Backend(const AwsConfig& config) : store(config) {}
    S3Store store;
    ObjectStorage storage{store};
  };
  struct Backends {
    std::mutex mutex;
    std::map<AwsConfig, Backend> by_config;
    std::string fingerprint;  // Of the configuration of `current`.
    Storage* current = nullptr;
  };
  std::string fingerprint = AwsConfig::compute_fingerprint();
  auto& backends = get_process_singleton<Backends>();
  const std::lock_guard lock(backends.mutex);
  if (fingerprint != backends.fingerprint) {
    const AwsConfig config = AwsConfig::read();
    backends.current = &backends.by_config.try_emplace(config, config).first->second.storage;
    backends.fingerprint = std::move(fingerprint);
  }
  return *backends.current;
}

}  // namespace ckpt::s3
