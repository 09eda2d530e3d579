#include "storage/s3/aws_config.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>

#include "base/environment.h"
#include "base/strings.h"
#include "base/throw_error.h"
#include "storage/s3/http.h"

namespace ckpt::s3 {
namespace {

std::string expand_home(const std::string& path) {
  return path.starts_with("~/") ? get_env_string("HOME") + path.substr(1) : path;
}

/// Adds the sections of an AWS profile file to `sections`. A missing file adds nothing.
void parse_profile_file(const std::string& path, bool is_credentials_file,
                        std::map<std::string, Profile>& sections) {
  std::ifstream file(path);
  Profile* section = nullptr;
  std::string parent_key;  // A key with no value, whose indented lines are nested settings.
  size_t parent_indent = 0;
  std::string raw_line;
  for (int line_number = 1; std::getline(file, raw_line); ++line_number) {
    if (line_number == 1 && raw_line.starts_with("\xEF\xBB\xBF")) raw_line.erase(0, 3);
    const std::string_view line = trim_whitespace(raw_line);
    if (line.empty() || line.starts_with('#') || line.starts_with(';')) continue;
    if (line.starts_with('[') && line.contains(']')) {
      std::string header(trim_whitespace(line.substr(1, line.find(']') - 1)));
      std::erase(header, '"');
      section =
          &sections[is_credentials_file || header == "default" ? "profile " + header : header];
      parent_key.clear();
      continue;
    }
    const size_t separator = line.find_first_of("=:");
    if (section == nullptr || separator == std::string_view::npos) {
      // The line is not quoted, because it may hold a secret.
      throw_error(
          ErrorCode::kInvalid,
          "line {} of {} is neither a [section] header nor a `name = value` setting in a section. "
          "Correct it, and save the file as UTF-8.",
          line_number, quote_string(path));
    }
    const std::string key = to_lower_case(trim_whitespace(line.substr(0, separator)));
    const std::string_view value = trim_whitespace(line.substr(separator + 1));
    const size_t indent = raw_line.find_first_not_of(" \t");
    if (!parent_key.empty() && indent > parent_indent) {
      (*section)[fmt::format("{}.{}", parent_key, key)] = value;
    } else {
      (*section)[key] = value;
      parent_key = value.empty() ? key : "";
      parent_indent = indent;
    }
  }
}

std::map<std::string, std::string> read_variables() {
  std::map<std::string, std::string> variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view assignment = *entry;
    if (!assignment.starts_with("AWS_")) continue;
    const size_t separator = assignment.find('=');
    const std::string_view value = trim_whitespace(assignment.substr(separator + 1));
    if (!value.empty()) variables.emplace(assignment.substr(0, separator), value);
  }
  return variables;
}

/// Returns the paths of the configuration file and the credentials file.
std::array<std::string, 2> get_profile_paths() {
  const auto get_path = [](const char* variable, const std::string& fallback) {
    const std::string path(trim_whitespace(get_env_string(variable)));
    return expand_home(path.empty() ? fallback : path);
  };
  return {get_path("AWS_CONFIG_FILE", "~/.aws/config"),
          get_path("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")};
}

}  // namespace

std::string AwsConfig::compute_fingerprint() {
  std::string text;
  for (const auto& [name, value] : read_variables()) text += fmt::format("{}={}\n", name, value);
  for (const std::string& path : get_profile_paths()) {
    struct stat status{};
    if (stat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) status = {};
    text += fmt::format("{} {} {} {}.{}\n", path, status.st_ino, status.st_size,
                        status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
  }
  return text;
}

AwsConfig AwsConfig::read() {
  AwsConfig config;
  config.variables_ = read_variables();
  const auto get_variable = [&](const std::string& name, const std::string& fallback) {
    return config.variables_.contains(name) ? config.variables_.at(name) : fallback;
  };
  const auto [config_path, credentials_path] = get_profile_paths();
  parse_profile_file(config_path, /*is_credentials_file=*/false, config.sections_);
  parse_profile_file(credentials_path, /*is_credentials_file=*/true, config.sections_);

  config.profile_name_ =
      get_variable("AWS_PROFILE", get_variable("AWS_DEFAULT_PROFILE", "default"));
  if (config.profile_name_ != "default" &&
      !config.sections_.contains("profile " + config.profile_name_)) {
    throw_error(ErrorCode::kInvalid,
                "the AWS profile {} is in neither {} nor {}. Correct AWS_PROFILE.",
                quote_string(config.profile_name_), quote_string(config_path),
                quote_string(credentials_path));
  }
  return config;
}

std::string AwsConfig::get_value(const std::string& variable, const std::string& setting) const {
  if (variables_.contains(variable)) return variables_.at(variable);
  return get_profile(profile_name_)[setting];
}

Profile AwsConfig::get_profile(const std::string& name) const {
  const auto iterator = sections_.find("profile " + name);
  return iterator != sections_.end() ? iterator->second : Profile{};
}

std::string AwsConfig::get_region() const {
  std::string region = get_value("AWS_REGION");
  if (region.empty()) region = get_value("AWS_DEFAULT_REGION", "region");
  if (region.empty()) return "us-east-1";
  if (!is_valid_region(region)) {
    throw_error(ErrorCode::kInvalid,
                "{} is not a valid AWS region. Set AWS_REGION to one like us-east-1.",
                quote_string(region));
  }
  return region;
}

std::string AwsConfig::get_endpoint_url(const std::string& service) const {
  const auto services = sections_.find("services " + get_value({}, "services"));
  Profile service_settings = services != sections_.end() ? services->second : Profile{};
  const std::string variable = service == "s3" ? "AWS_ENDPOINT_URL_S3" : "AWS_ENDPOINT_URL_STS";
  for (std::string url :
       {get_value(variable), get_value("AWS_ENDPOINT_URL"),
        service_settings[service + ".endpoint_url"], get_value({}, "endpoint_url")}) {
    if (url.empty()) continue;
    if (get_url_host(url).empty() || url.find_first_of("?#") != std::string::npos) {
      // The URL is not quoted, because it may hold a password.
      throw_error(
          ErrorCode::kInvalid,
          "the endpoint in {}, AWS_ENDPOINT_URL or the profile's endpoint_url is invalid. Use a "
          "URL "
          "like https://host:9000, with no user name or query.",
          variable);
    }
    url.erase(url.find_last_not_of('/') + 1);
    return url;
  }
  return {};
}

std::string AwsConfig::get_ca_bundle() const {
  const std::string bundle = get_value("AWS_CA_BUNDLE", "ca_bundle");
  return bundle.empty() ? get_env_string("SSL_CERT_FILE") : expand_home(bundle);
}

bool is_valid_region(const std::string& region) {
  return !region.empty() && std::ranges::all_of(region, [](unsigned char character) {
    return std::isalnum(character) != 0 || character == '-' || character == '_';
  });
}

std::string format_aws_host(const std::string& service, const std::string& region) {
  return fmt::format("{}.{}.amazonaws.com{}", service, region,
                     region.starts_with("cn-") ? ".cn" : "");
}

}  // namespace ckpt::s3
