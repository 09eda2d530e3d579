// Helpers shared by the readers of pickle-based formats.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "ckpt/state/state.h"
#include "ckpt/storage/storage.h"
#include "formats/nodes.h"
#include "formats/pickle/graph.h"
#include "formats/pickle/parse_error.h"
#include "formats/torch/allocation_limit.h"
#include "formats/torch/dtypes.h"

namespace ckpt::torch_format {

using pickle::Graph;
using pickle::require;
using pickle::throw_malformed_file;
using pickle::throw_parse_error;
using pickle::Value;
using pickle::ValueKind;
using pickle::Values;

[[noreturn]] void throw_with_path(const Path& path, const pickle::ParseError& error);

/// Runs `work`, and converts a ParseError to an Error whose message starts with `path`.
template <class Work>
auto with_path_context(const Path& path, const Work& work) {
  try {
    return work();
  } catch (const pickle::ParseError& error) {
    throw_with_path(path, error);
  }
}

/// Parses a storage's location tag. Accelerators other than CUDA map to the host.
Device parse_location_tag(std::string_view location);

/// Converts a tuple or list of integers, or a torch.Size. Returns nullopt for any other value.
std::optional<Dims> as_dims(const Value& value);

/// The arguments of a call. Empty for any other value.
const Values& get_arguments(const Value& value);

}  // namespace ckpt::torch_format
