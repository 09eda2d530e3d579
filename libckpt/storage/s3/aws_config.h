// The settings that AWS's own tools read: environment variables and the profile files.
#pragma once

#include <map>
#include <string>

namespace ckpt::s3 {

/// The settings of one profile. A setting in a nested section is named like "s3.endpoint_url".
using Profile = std::map<std::string, std::string>;

/// A snapshot of the AWS_* environment variables, ~/.aws/config and ~/.aws/credentials.
class AwsConfig {
 public:
  /// Throws kInvalid if a file is malformed, or if AWS_PROFILE names a profile that does not exist.
  static AwsConfig read();

  /// Returns a value that changes with the environment variables, and with the size or modification
  /// time of either file. Opens no file.
  static std::string compute_fingerprint();

  /// Returns the environment variable `variable` if it is set, or else the selected profile's
  /// `setting`, or else an empty string. Either name may be empty.
  [[nodiscard]] std::string get_value(const std::string& variable,
                                      const std::string& setting = {}) const;

  [[nodiscard]] const std::string& get_profile_name() const { return profile_name_; }

  /// Returns an empty profile if `name` does not exist.
  [[nodiscard]] Profile get_profile(const std::string& name) const;

  /// "us-east-1" if no region is configured.
  [[nodiscard]] std::string get_region() const;

  /// Returns the URL that is configured for `service` ("s3" or "sts"), without a trailing slash, or
  /// an empty string for AWS's own endpoint. Throws kInvalid for a malformed URL.
  [[nodiscard]] std::string get_endpoint_url(const std::string& service) const;

  [[nodiscard]] std::string get_ca_bundle() const;

  auto operator<=>(const AwsConfig&) const = default;

 private:
  std::map<std::string, std::string> variables_;
  std::map<std::string, Profile> sections_;  // By header: "profile default", "services minio".
  std::string profile_name_;
};

/// Whether `region` is safe to use in a host name.
bool is_valid_region(const std::string& region);

/// "s3.eu-west-1.amazonaws.com"
std::string format_aws_host(const std::string& service, const std::string& region);

}  // namespace ckpt::s3
