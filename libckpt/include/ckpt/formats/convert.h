#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "ckpt/distributed/coordinator.h"
#include "ckpt/planning/options.h"
#include "ckpt/state/source.h"
#include "ckpt/storage/storage.h"

namespace ckpt {

struct ConvertOptions {
  /// "ckpt", "torch", "safetensors", "hdf5", "dcp" or "libtorch". The default is the input's format
  /// for a conversion in place, and otherwise follows the output's suffix, or is "ckpt".
  std::string format{};

  /// Applied in this order, with the same meaning as in a restore.
  std::string select{};
  std::vector<std::string> include{};
  std::vector<std::string> exclude{};
  std::vector<std::pair<std::string, std::string>> rename{};
  std::vector<RegexRename> rename_regex{};
  bool drop_tied = false;  ///< Keeps only the first name of a tied tensor.

  std::string dtype{};    ///< The dtype to cast floating-point tensors to, such as "bf16".
  bool compress = false;  ///< For the native format.
  /// For the native and DCP formats: the rank count for which to split the tensors by rows. For
  /// other formats, 1 keeps only the first rank's buffers.
  int ranks = 0;
  int64_t max_shard_bytes = 0;  ///< For safetensors: makes the output a directory of shards.
  bool force = false;           ///< Allows replacing an existing output.
  /// Copies the input directory's Hugging Face config and tokenizer files to a directory output.
  bool copy_config_files = true;
  ProgressCallback on_progress{};
  /// Receives one message for each file that is replaced or deleted, and warnings.
  std::function<void(const std::string&)> log = log_to_stderr;
};

/// Writes the checkpoint at `from` to `to`, in bounded memory. The output appears complete and
/// durable, or not at all. Returns the name of its format.
std::string convert(const Path& from, const Path& to, const ConvertOptions& options,
                    Storage& storage = get_default_storage());

/// Writes a copy in the same format that differs only in its device tags. A tensor that no rule
/// matches keeps its tag. Opens no GPU. Returns the number of tensors with a new tag. `log` is as
/// in ConvertOptions.
int64_t remap(const Path& from, const Path& to, const DeviceMap& map, bool force = false,
              const ProgressCallback& on_progress = {}, Storage& storage = get_default_storage(),
              const std::function<void(const std::string&)>& log = log_to_stderr);

/// Like save(), in any format that convert() accepts other than "ckpt". Several ranks first save a
/// temporary native checkpoint, which rank 0 converts and deletes.
void save_as(State state, const Path& path, const std::string& format, Coordinator& coordinator,
             Storage& storage = get_default_storage());

}  // namespace ckpt
