#pragma once

#include <string>
#include <vector>

#include "formats/composed_source.h"

namespace ckpt::deepspeed {

/// One torch.save file, opened as a part of a ComposedSource.
struct RankFile {
  ComposedSource::PartId part = 0;
  const Source* source = nullptr;

  /// Returns the value of `key` in `dict`, a node of this file. Throws kInvalid if there is none of
  /// type `kind`.
  [[nodiscard]] const Node& get(const Node& dict, std::string_view key, Kind kind) const;
  [[nodiscard]] const Node& get(std::string_view key, Kind kind) const {
    return get(source->tree(), key, kind);
  }

  /// Throws kDamaged unless `condition` holds. `subject` is what differs from the other files.
  void require_match(bool condition, std::string_view subject) const;
};

struct RankFiles {
  std::vector<RankFile> models;      ///< One for each rank under ZeRO-3, and otherwise one.
  std::vector<RankFile> optimizers;  ///< One for each rank, or none without ZeRO.
  bool is_stage3 = false;
};

/// Opens the files of all ranks, and checks that none is missing.
RankFiles open_rank_files(ComposedSource& source, const PathProbe& directory);

/// Throws kInvalid. `layout` completes "was saved with".
[[noreturn]] void throw_unsupported_layout(const std::string& path, std::string_view layout);

/// Returns the value of `key` in `dict`, or null if it is absent or None.
const Node* find_value(const Node& dict, std::string_view key);

}  // namespace ckpt::deepspeed
