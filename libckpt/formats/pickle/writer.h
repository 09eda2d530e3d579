#pragma once

#include <functional>
#include <string>

#include "formats/pickle/graph.h"

namespace ckpt::pickle {

/// The maximum nesting depth of the objects in a pickle. Python's default recursion limit is lower.
inline constexpr int kMaxNesting = 2000;

enum class Dialect {
  kProtocol4,
  /// Protocol 2, restricted where possible to what `torch.load(weights_only=True)` accepts.
  kTorch,
  /// The subset that LibTorch's unpickler reads. The values must be a tree of TorchScript types.
  kScript,
};

/// Returns a replacement for `value`, or null to write it unchanged. Not called for scalars.
using Substitute = std::function<const Value*(const Value& value)>;

/// Serializes `root`, preserving shared references and cycles. Throws if the output exceeds
/// `max_bytes` or a limit of read().
std::string write(const Value& root, Dialect dialect, int64_t max_bytes,
                  const Substitute& substitute = {});

/// Returns the BINUNICODE opcode that pushes `text`.
std::string encode_string(std::string_view text);

}  // namespace ckpt::pickle
