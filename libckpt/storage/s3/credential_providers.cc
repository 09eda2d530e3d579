#include "storage/s3/credential_providers.h"

#include <arpa/inet.h>

#include <algorithm>
#include <fstream>
#include <iterator>
#include <nlohmann/json.hpp>
#include <pugixml.hpp>
#include <sstream>

#include "base/cancellation.h"
#include "base/nonce.h"
#include "base/strings.h"
#include "base/subprocess.h"
#include "base/throw_error.h"
#include "storage/s3/retry.h"

namespace ckpt::s3 {
namespace {

constexpr int kMaxRoleChainLength = 8;
constexpr std::chrono::seconds kInstanceMetadataTimeout{1};

/// `cause` must not contain a secret, so it never quotes a provider's output.
[[noreturn]] void throw_provider_error(const std::string& source, std::string_view cause) {
  throw_error(ErrorCode::kIo, "cannot get AWS credentials from {}: {}.", source, cause);
}

bool contains_control_character(std::string_view text) {
  return std::ranges::any_of(text, [](unsigned char byte) { return std::iscntrl(byte) != 0; });
}

/// `expiration` is in ISO 8601 format, or empty.
Credentials make_credentials(std::string access_key_id, std::string secret_access_key,
                             std::string session_token, std::string expiration,
                             const std::string& source) {
  if (access_key_id.empty() || secret_access_key.empty()) {
    throw_provider_error(source, "the access key ID or the secret access key is missing");
  }
  if (contains_control_character(access_key_id + session_token)) {
    throw_provider_error(source, "the access key ID or the session token has a control character");
  }
  Credentials credentials{std::move(access_key_id), std::move(secret_access_key),
                          std::move(session_token), std::nullopt, source};
  if (expiration.empty()) return credentials;
  if (expiration.ends_with('Z')) expiration.replace(expiration.size() - 1, 1, "+00:00");
  std::chrono::sys_time<std::chrono::nanoseconds> time;
  std::istringstream stream(expiration);
  if (!std::chrono::from_stream(stream, "%FT%T%Ez", time)) {
    throw_provider_error(source, "the expiration time is not in ISO 8601 format");
  }
  credentials.expiration = std::chrono::floor<std::chrono::seconds>(time);
  return credentials;
}

/// Parses the JSON of credential_process, the container endpoint and the instance metadata service.
Credentials parse_json_credentials(const std::string& text, const std::string& source) {
  const auto document = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!document.is_object()) throw_provider_error(source, "its output is not a JSON object");
  const auto get_field = [&](const char* name) {
    const auto field = document.find(name);
    return field != document.end() && field->is_string() ? field->get<std::string>() : "";
  };
  return make_credentials(get_field("AccessKeyId"), get_field("SecretAccessKey"),
                          get_field(document.contains("Token") ? "Token" : "SessionToken"),
                          get_field("Expiration"), source);
}

std::string read_token_file(const std::string& path, const std::string& source) {
  std::ifstream file(path);
  if (!file) throw_provider_error(source, "cannot read the token file " + quote_string(path));
  return std::string(trim_whitespace(std::string(std::istreambuf_iterator(file), {})));
}

/// Sends `request` with retries, and returns the body of its 2xx response.
std::string fetch_body(const HttpRequest& request, const std::string& source) {
  for (Backoff backoff;;) {
    HttpResponse response = send_request(request);
    if (response.is_success()) return std::move(response.body);
    const ServiceError error = parse_service_error(response);
    if (is_transient_failure(response, error) && backoff.wait_before_retry(response)) continue;
    throw_provider_error(
        source, response.transport_error != TransportError::kNone
                    ? response.transport_message
                    : fmt::format("HTTP status {} {}", response.status, escape_string(error.code)));
  }
}

/// Calls an AssumeRole action of the Security Token Service. `role` has a profile's role settings.
Credentials assume_role(const AwsConfig& config, const std::string& action, Profile role,
                        const std::string& extra_parameters,
                        const std::optional<Credentials>& signer) {
  const std::string source = fmt::format("{} of {}", action, quote_string(role["role_arn"]));
  if (role["role_session_name"].empty()) role["role_session_name"] = "libckpt-" + make_nonce();
  std::string form = fmt::format("Action={}&Version=2011-06-15{}", action, extra_parameters);
  for (const auto& [setting, parameter] : {std::pair{"role_arn", "RoleArn"},
                                           {"role_session_name", "RoleSessionName"},
                                           {"external_id", "ExternalId"},
                                           {"duration_seconds", "DurationSeconds"}}) {
    if (role[setting].empty()) continue;
    form += fmt::format("&{}={}", parameter, encode_url_component(role[setting]));
  }
  std::string url = config.get_endpoint_url("sts");
  if (url.empty()) url = "https://" + format_aws_host("sts", config.get_region());
  HttpRequest request{.method = "POST",
                      .url = url + "/",
                      .headers = {"Content-Type: application/x-www-form-urlencoded"},
                      .body = std::as_bytes(std::span(form)),
                      .ca_bundle = config.get_ca_bundle()};
  if (signer) request.signature = {"sts", config.get_region(), *signer};

  pugi::xml_document document;
  document.load_string(fetch_body(request, source).c_str());
  const pugi::xml_node result =
      document.document_element().child((action + "Result").c_str()).child("Credentials");
  return make_credentials(result.child_value("AccessKeyId"), result.child_value("SecretAccessKey"),
                          result.child_value("SessionToken"), result.child_value("Expiration"),
                          source);
}

Credentials load_web_identity(const AwsConfig& config, Profile role) {
  const std::string source = "the web identity token";
  if (role["role_arn"].empty()) throw_provider_error(source, "AWS_ROLE_ARN is not set");
  const std::string token = read_token_file(role["web_identity_token_file"], source);
  return assume_role(config, "AssumeRoleWithWebIdentity", std::move(role),
                     "&WebIdentityToken=" + encode_url_component(token), std::nullopt);
}

std::optional<Credentials> load_from_environment(const AwsConfig& config) {
  if (config.get_value("AWS_ACCESS_KEY_ID").empty()) return std::nullopt;
  return make_credentials(config.get_value("AWS_ACCESS_KEY_ID"),
                          config.get_value("AWS_SECRET_ACCESS_KEY"),
                          config.get_value("AWS_SESSION_TOKEN"), {},
                          "the variables AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY");
}

/// Whether an authorization token may be sent to `url`: over TLS, or to the local host or the
/// container agents of ECS and EKS.
bool is_allowed_container_url(const std::string& url) {
  const std::string host = get_url_host(url);
  in_addr address{};
  if (inet_pton(AF_INET, host.c_str(), &address) == 1 && host.starts_with("127.")) return true;
  constexpr auto kHosts = std::to_array<std::string_view>(
      {"localhost", "[::1]", "169.254.170.2", "169.254.170.23", "[fd00:ec2::23]"});
  return std::ranges::contains(kHosts, host) || (!host.empty() && url.starts_with("https://"));
}

std::optional<Credentials> load_from_container(const AwsConfig& config) {
  const std::string source = "the container credentials endpoint";
  const std::string path = config.get_value("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI");
  const std::string url = path.empty() ? config.get_value("AWS_CONTAINER_CREDENTIALS_FULL_URI")
                                       : "http://169.254.170.2" + path;
  if (url.empty()) return std::nullopt;
  if (!is_allowed_container_url(url)) {
    throw_provider_error(source, "its URL must use https or a loopback or container agent address");
  }
  const std::string token_path = config.get_value("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE");
  const std::string token = token_path.empty()
                                ? config.get_value("AWS_CONTAINER_AUTHORIZATION_TOKEN")
                                : read_token_file(token_path, source);
  if (contains_control_character(token)) {
    throw_provider_error(source, "the authorization token has a control character");
  }
  HttpRequest request{.url = url, .ca_bundle = config.get_ca_bundle(), .bypass_proxy = true};
  if (!token.empty()) request.headers.push_back("Authorization: " + token);
  return parse_json_credentials(fetch_body(request, source), source);
}

/// Uses IMDSv2. Returns nothing if the service does not answer or the instance has no role.
std::optional<Credentials> load_from_instance(const AwsConfig& config) {
  if (to_lower_case(config.get_value("AWS_EC2_METADATA_DISABLED")) == "true") return std::nullopt;
  const std::string source = "the instance metadata service";
  std::string endpoint =
      config.get_value("AWS_EC2_METADATA_SERVICE_ENDPOINT", "ec2_metadata_service_endpoint");
  if (endpoint.empty()) endpoint = "http://169.254.169.254";
  endpoint.erase(endpoint.find_last_not_of('/') + 1);

  HttpRequest request{.method = "PUT",
                      .url = endpoint + "/latest/api/token",
                      .headers = {"X-aws-ec2-metadata-token-ttl-seconds: 300"},
                      .bypass_proxy = true,
                      .stall_timeout = kInstanceMetadataTimeout};
  // The service throttles when all ranks of a host ask at once; an absent one is not retried.
  const auto send_while_throttled = [&] {
    for (Backoff backoff;;) {
      HttpResponse response = send_request(request);
      if (response.status == 0 || !is_transient_failure(response, {}) ||
          !backoff.wait_before_retry(response)) {
        return response;
      }
    }
  };
  const HttpResponse token = send_while_throttled();
  if (!token.is_success() || contains_control_character(token.body)) return std::nullopt;
  request.method = "GET";
  request.url = endpoint + "/latest/meta-data/iam/security-credentials/";
  request.headers = {"X-aws-ec2-metadata-token: " + token.body};
  const HttpResponse role = send_while_throttled();
  if (!role.is_success()) return std::nullopt;
  request.url += trim_whitespace(role.body);
  return parse_json_credentials(fetch_body(request, source), source);
}

Credentials load_from_process(const std::string& command, const std::string& profile_name) {
  const std::string source = "the credential_process of profile " + quote_string(profile_name);
  return parse_json_credentials(run_shell_command(command, source, get_call_timeout()), source);
}

/// `chain_length` is the number of roles that have led to this profile.
std::optional<Credentials> load_from_profile(const AwsConfig& config, const std::string& name,
                                             int chain_length) {
  Profile profile = config.get_profile(name);
  const std::string source = "profile " + quote_string(name);
  if (chain_length > kMaxRoleChainLength)
    throw_provider_error(source, "source_profile is circular");
  if (!profile["web_identity_token_file"].empty()) return load_web_identity(config, profile);
  const bool has_keys = !profile["aws_access_key_id"].empty();
  // A source profile's keys take precedence over its role, so that a profile can be its own source.
  if (!profile["role_arn"].empty() && !(has_keys && chain_length > 0)) {
    if (!profile["mfa_serial"].empty()) {
      throw_provider_error(source, "mfa_serial needs a prompt; use a credential_process instead");
    }
    const std::string& provider = profile["credential_source"];
    const std::optional<Credentials> signer =
        provider == "Environment"    ? load_from_environment(config)
        : provider == "EcsContainer" ? load_from_container(config)
        : provider == "Ec2InstanceMetadata"
            ? load_from_instance(config)
            : load_from_profile(config, profile["source_profile"], chain_length + 1);
    if (!signer) {
      throw_provider_error(source, "its source_profile or credential_source has no credentials");
    }
    return assume_role(config, "AssumeRole", profile, {}, signer);
  }
  if (has_keys) {
    return make_credentials(profile["aws_access_key_id"], profile["aws_secret_access_key"],
                            profile["aws_session_token"], {}, source);
  }
  if (!profile["credential_process"].empty()) {
    return load_from_process(profile["credential_process"], name);
  }
  if (profile.contains("sso_session") || profile.contains("sso_start_url") ||
      profile.contains("login_session")) {
    throw_provider_error(source,
                         "browser sign-in is not supported. Select another profile with "
                         "`credential_process = aws configure export-credentials --profile "
                         "NAME`, where NAME is this profile");
  }
  return std::nullopt;
}

}  // namespace

Credentials load_credentials(const AwsConfig& config) {
  if (auto credentials = load_from_environment(config)) return *credentials;
  Profile profile = config.get_profile(config.get_profile_name());
  const std::string token_path = config.get_value("AWS_WEB_IDENTITY_TOKEN_FILE");
  if (!token_path.empty() && profile["source_profile"].empty() &&
      profile["credential_source"].empty()) {
    return load_web_identity(
        config,
        {{"web_identity_token_file", token_path},
         {"role_arn", config.get_value("AWS_ROLE_ARN", "role_arn")},
         {"role_session_name", config.get_value("AWS_ROLE_SESSION_NAME", "role_session_name")}});
  }
  if (auto credentials = load_from_profile(config, config.get_profile_name(), 0))
    return *credentials;
  if (auto credentials = load_from_container(config)) return *credentials;
  return load_from_instance(config).value_or(Credentials{});
}

}  // namespace ckpt::s3
