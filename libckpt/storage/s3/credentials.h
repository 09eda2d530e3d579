// AWS's credential provider chain.
#pragma once

#include "storage/s3/aws_config.h"
#include "storage/s3/http.h"

namespace ckpt::s3 {

/// Returns the credentials of the first provider that is configured, in the order of AWS's SDKs:
/// environment keys, a role to assume, web identity, profile keys, credential_process, the
/// container endpoint and the instance role. With none, they are anonymous. The result is cached
/// for each `config`, and refreshed before it expires. Thread-safe. Throws kIo if the provider
/// fails.
Credentials get_credentials(const AwsConfig& config);

/// Replaces `rejected`, which a server has refused, in the cache. Returns whether the provider gave
/// different credentials.
bool refresh_credentials(const AwsConfig& config, const Credentials& rejected);

}  // namespace ckpt::s3
