// The files of a training directory that are not checkpoints: JSON documents, tokenizer files, and
// the list of digests that libckpt's Trainer and Accelerator write.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "formats/format.h"

namespace ckpt {

inline constexpr std::string_view kChecksumsFileName = "checksums.libckpt.json";

/// Parses a file from Python's json module, which also writes NaN and Infinity.
Node read_json_file(const PathProbe& probe);

/// Reads all of a file. Throws kDamaged if it is named like JSON but is not valid JSON.
void check_auxiliary_file(const PathProbe& probe, const ProgressCallback& on_progress);

/// The size of each file, and the digest of each of its blocks.
class FileChecksums {
 public:
  /// Has no entries if the directory has no kChecksumsFileName.
  explicit FileChecksums(const PathProbe& directory);

  [[nodiscard]] bool has_training_state() const { return has_training_state_; }
  [[nodiscard]] bool contains(const std::string& name) const { return files_.contains(name); }
  [[nodiscard]] std::vector<std::string> list_files() const;

  /// Throws kDamaged if the file `name` is listed, and is missing or has other contents.
  void check_file(const std::string& name, const ProgressCallback& on_progress = {}) const;

 private:
  struct Entry {
    int64_t size = 0;
    std::vector<Node> digests;
  };

  Storage& storage_;
  Path directory_;
  int64_t block_size_ = 0;
  bool has_training_state_ = false;
  std::map<std::string, Entry> files_;
};

}  // namespace ckpt
