// The write functions that get_torch_formats() registers, and their shared helpers.
#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "formats/format.h"
#include "formats/torch/encoder.h"
#include "formats/zip/zip_writer.h"

namespace ckpt::torch_format {

void write_torch(Source& source, WriteTransaction& output, const FormatOptions& options);
void write_script(Source& source, WriteTransaction& output, const FormatOptions& options);
void write_dcp(Source& source, WriteTransaction& output, const FormatOptions& options);

/// Returns the tree that a program without libckpt expects. Objects are replaced by their states,
/// and attributes other than a state dict's `_metadata` are removed. A per-rank value becomes a
/// list, except where such a program saves rank 0's value: module buffers and Lightning's entries.
Node make_upstream_tree(const Source& source);

/// The directory prefix of all records in a written archive.
inline const std::string kDirectory = "archive/";

/// Assigns storage keys to the tensors of one archive. Each tensor has its own storage.
class StorageTable {
 public:
  std::string get_storage_key(TensorId id, const std::string& name);
  StorageKeyCallback keys() {
    return [this](TensorId id, const std::string& name) { return get_storage_key(id, name); };
  }

  /// Indexed by storage key.
  [[nodiscard]] const std::vector<std::pair<TensorId, std::string>>& tensors() const {
    return tensors_;
  }

  /// Adds the pickle, the storages and the standard records, and ends the archive. `box` selects a
  /// shard if the archive has one tensor.
  void finish_archive(ZipWriter& zip, std::string pickle, const std::optional<Box>& box = {}) const;

 private:
  std::vector<std::pair<TensorId, std::string>> tensors_;
  std::unordered_map<TensorId, size_t> keys_;
};

/// Returns `base_name`, with a numeric suffix if the output directory already has that name.
std::string make_unique_dcp_name(const WriteTransaction& output, const std::string& base_name);

}  // namespace ckpt::torch_format
