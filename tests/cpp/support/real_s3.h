// tests/s3/test_s3_cpp.py starts a MinIO server, and runs the tests with the parameter "S3".
#pragma once

#include <string>
#include <vector>

#include "base/environment.h"
#include "support/helpers.h"

namespace ckpt::test {

inline std::string get_test_bucket_uri() { return get_env_string("LIBCKPT_TEST_S3_URI"); }

/// Returns `backends`, followed by "S3" if LIBCKPT_TEST_S3_URI names a bucket.
inline std::vector<std::string> add_s3_backend(const auto& backends) {
  std::vector<std::string> names(backends.begin(), backends.end());
  if (!get_test_bucket_uri().empty()) names.emplace_back("S3");
  return names;
}

/// Returns an unused directory in that bucket, whose name needs percent-encoding.
inline Path make_s3_directory(const TemporaryDirectory& temporary) {
  return Path(get_test_bucket_uri()) / "a b=1+2%41é" / temporary.path.filename();
}

}  // namespace ckpt::test
