#pragma once

#include <string>
#include <vector>

#include "ckpt/state/source.h"

namespace ckpt::cli {

/// One named item of a checkpoint: a tensor or a non-tensor value.
struct Entry {
  std::string name;
  const TensorInfo* tensor = nullptr;  ///< For a per-rank tensor, the lowest rank's.
  std::vector<Device> devices{};       ///< Over all ranks.
  int64_t bytes = 0;                   ///< Over all ranks.
  int64_t chunks = 0;
  std::string tied_to{};  ///< An earlier name of the same tensor.
  const Node* value = nullptr;
  bool per_rank = false;
  std::vector<TensorId> ids{};  ///< One tensor ID per rank.
};

/// Returns the entries in tree order. They point into `source`.
std::vector<Entry> list_entries(Source& source);

/// "float32 [2, 3]"
std::string format_tensor_type(const TensorInfo& info);

/// Formats a non-tensor value as one short line that is safe to print on a terminal.
std::string format_value(const Node& value);

}  // namespace ckpt::cli
