#pragma once

#include <optional>
#include <vector>

#include "ckpt/state/source.h"
#include "formats/format.h"
#include "formats/nodes.h"
#include "planning/restore/name_rules.h"

namespace ckpt {

struct Edits {
  MatchOptions names{};  ///< Only the fields from `select` to `rename_regex` are used.
  std::optional<DType> dtype{};
  Retags devices{};
  bool drops_rank_buffers = false;  ///< Keeps only rank 0's value of per-rank buffers.
  bool drops_tied_names = false;    ///< Applies drop_tied_names() after the other edits.
};

/// The input of a format's writer: a source with `Edits` applied, per-rank values inline, and the
/// remaining tensors renumbered from 0.
class EditedSource final : public InlineSource {
 public:
  /// `base` must outlive this. Throws kInvalid for a glob that matches nothing, unless `glob_usage`
  /// is given to receive that.
  EditedSource(Source& base, const Edits& edits, GlobUsage* glob_usage = nullptr);

  [[nodiscard]] int64_t tensor_count() const { return std::ssize(tensors_); }
  [[nodiscard]] const std::string& name(TensorId id) const { return tensors_[id].name; }

  [[nodiscard]] const SourceInfo& info() const override { return base_.info(); }
  [[nodiscard]] const Node& tree() const override { return tree_; }
  [[nodiscard]] const TensorInfo& tensor(TensorId id) const override {
    return tensors_.at(id).info;
  }
  [[nodiscard]] int64_t chunk_count(TensorId id) const override {
    return base_.chunk_count(tensors_.at(id).base);
  }
  void read(std::span<const Read> reads, const ReadOptions& options) override;
  std::vector<Error> verify(const ProgressCallback& on_progress) override {
    return base_.verify(on_progress);
  }

 private:
  struct EditedTensor {
    TensorId base;
    TensorInfo info;
    std::string name{};  // The name in the base source.
  };

  void read_cast(std::span<const Read* const> reads, const ReadOptions& options);

  Source& base_;
  Node tree_;
  std::vector<EditedTensor> tensors_;
};

/// Applies `rules` to a tree whose per-rank values are inline. `tensors` lists its tensors. Throws
/// kInvalid for a rename that matches nothing, or gives two entries one name. The caller checks the
/// usage of the globs.
Node edit_names(Node tree, NameRules& rules, std::span<const NamedTensor> tensors);

/// Removes each dict entry whose tensor also has an earlier name. Pickled objects and per-rank
/// values are unchanged.
void drop_tied_names(Node& tree);

}  // namespace ckpt
