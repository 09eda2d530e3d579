#pragma once

#include <list>
#include <vector>

#include "ckpt/state/source.h"
#include "formats/hdf5/types.h"
#include "formats/nodes.h"

namespace ckpt::hdf5 {

/// The maximum chunk size. A chunk is decompressed into memory in full.
inline constexpr int64_t kMaxChunkBytes = 1 << 30;

/// A dataset that is read as a tensor.
struct Dataset {
  std::string name;  ///< The dataset's path in the HDF5 file.
  TensorInfo info;
  Element element;
  int64_t chunk_bytes = 0;
  int64_t offset = -1;  ///< The file offset of the elements if stored contiguously, else -1.
};

/// Reads through libhdf5 the datasets that are not contiguous byte ranges: chunked, compressed,
/// compact and unallocated ones. Its tree is empty.
class ChunkedSource final : public InlineSource {
 public:
  /// The caller must hold an Hdf5Lock.
  ChunkedSource(const std::string& path, std::vector<Dataset> datasets);
  ChunkedSource(const ChunkedSource&) = delete;
  ChunkedSource& operator=(const ChunkedSource&) = delete;
  ~ChunkedSource() override;

  [[nodiscard]] const SourceInfo& info() const override { return info_; }
  [[nodiscard]] const Node& tree() const override { return tree_; }
  [[nodiscard]] const TensorInfo& tensor(TensorId id) const override { return datasets_[id].info; }
  [[nodiscard]] int64_t chunk_count(TensorId /*id*/) const override { return 1; }
  void read(std::span<const Read> reads, const ReadOptions& options) override;
  std::vector<Error> verify(const ProgressCallback& on_progress) override;

 private:
  hid_t open_dataset(TensorId id);
  void read_range(TensorId id, const Box& box, int64_t begin, int64_t end, std::byte* to);

  SourceInfo info_;
  Node tree_;
  std::vector<Dataset> datasets_;
  Handle file_;
  std::list<std::pair<TensorId, Handle>> open_datasets_;  // With their chunk caches; newest first.
};

}  // namespace ckpt::hdf5
