#pragma once

#include "storage/s3/aws_config.h"
#include "storage/s3/http.h"

namespace ckpt::s3 {

/// get_credentials() without its cache.
Credentials load_credentials(const AwsConfig& config);

}  // namespace ckpt::s3
