// The Hugging Face config and tokenizer files that a conversion copies along with the weights.
#pragma once

#include <string>
#include <vector>

#include "ckpt/storage/storage.h"

namespace ckpt {

class ConfigFiles {
 public:
  /// Finds the files in the directory `input_path`, or next to it if it is a model's weights file
  /// or index. Finds none for an empty path.
  ConfigFiles(Storage& storage, const Path& input_path);

  /// Adds to a directory output the files whose names it does not have yet.
  void add_new_files(WriteTransaction& transaction);

  /// After the commit, replaces each of the other files that differs, atomically.
  void replace_existing_files();

  /// Returns one log message for each file that was written.
  [[nodiscard]] const std::vector<std::string>& get_messages() const { return messages_; }

 private:
  Storage& storage_;
  Path input_directory_;
  std::vector<std::string> names_;
  std::vector<Path> existing_outputs_;
  std::vector<std::string> messages_;
};

}  // namespace ckpt
