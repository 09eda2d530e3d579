#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "formats/file_source.h"

namespace ckpt {

/// A checkpoint that consists of other Sources, its parts. Each tensor is a tensor of one part, or
/// a concatenation of element ranges of several. A reader adds parts and tensors, and then calls
/// finish().
class ComposedSource : public InlineSource {
 public:
  using PartId = size_t;

  /// Elements [begin, begin + count) of a one-dimensional tensor of a part.
  struct Range {
    PartId part = 0;
    TensorId tensor = 0;
    int64_t begin = 0;
    int64_t count = 0;
  };

  ComposedSource(const Path& path, std::string_view format);

  /// `check` runs before the first read from the part, and throws if its files are corrupt.
  PartId add_part(std::unique_ptr<Source> source, std::function<void()> check = {});
  /// Adds a part that a Range may refer to.
  PartId add_file_part(std::unique_ptr<FileSource> source);
  [[nodiscard]] Source& get_part(PartId id) const { return *parts_.at(id).source; }

  /// Returns a copy of `node`, which is in the tree of `part`, that refers to this source's tensors
  /// and has its per-rank values inline. Tied tensors stay tied.
  Node import_node(PartId part, const Node& node);

  /// Adds a tensor that equals one of a part, but is tied to no other tensor.
  TensorId add_copy(PartId part, TensorId id);

  /// Adds a tensor whose elements, in row-major order, are those of `ranges`, of which there is at
  /// least one. Throws kDamaged, naming `name`, unless they are in bounds, have one dtype, and add
  /// up to `shape`.
  TensorId add_concatenation(const Dims& shape, std::span<const Range> ranges,
                             const std::string& name);

  /// Counts a file that belongs to no part in info().
  void count_file(int64_t size);

  /// Sets the tree, keys its optimizer state by name, and infers the tensors' missing roles.
  void finish(Node tree, int rank_count);

  [[nodiscard]] const SourceInfo& info() const override { return info_; }
  [[nodiscard]] const Node& tree() const override { return tree_; }
  [[nodiscard]] const TensorInfo& tensor(TensorId id) const override;
  [[nodiscard]] int64_t chunk_count(TensorId id) const override;
  void read(std::span<const Read> reads, const ReadOptions& options) override;
  std::vector<Error> verify(const ProgressCallback& on_progress) override;
  [[nodiscard]] bool has_checksums() const override;
  void defer_checksums() override;

 private:
  struct Part {
    std::unique_ptr<Source> source;
    std::function<void()> check;  // Cleared when it has passed.
    std::map<TensorId, TensorId> imported_ids{};
    FileSource* file_source = nullptr;  // `source`, if add_file_part() added it.
  };
  struct Segment {
    int64_t offset = 0;  // Of the range's first element in the composed tensor.
    Range range;
  };
  struct ComposedTensor {
    TensorInfo info;
    PartId part = 0;
    TensorId id_in_part = -1;  // Negative for a concatenation.
    std::vector<Segment> segments{};
  };

  void add_segment_reads(const Read& read,
                         std::map<PartId, std::vector<FileSource::RangeRead>>& reads) const;
  void run_check(Part& part);

  SourceInfo info_;
  Node tree_;
  std::vector<Part> parts_;
  std::deque<ComposedTensor> tensors_;
  std::mutex check_mutex_;
};

}  // namespace ckpt
