// Transfers checkpoint bytes between ranks over a c10d backend.
#pragma once

#include <memory>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "distributed/job_store.h"

namespace ckpt::libtorch {

using Backend = c10::intrusive_ptr<c10d::Backend>;

/// Returns the message of a c10d error without its backtrace, escaped for printing.
std::string format_c10d_error(const std::exception& error);

/// `device` is the device whose memory `backend` can send from.
std::unique_ptr<Transport> make_transport(Backend backend, Device device, Seconds timeout);

}  // namespace ckpt::libtorch
