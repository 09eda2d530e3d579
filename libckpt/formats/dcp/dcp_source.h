#pragma once

#include <map>

#include "formats/dcp/dcp_index.h"
#include "formats/dcp/zstd_item_cache.h"
#include "formats/torch/decoder.h"
#include "formats/zip/zip_reader.h"

namespace ckpt::torch_format {

/// The file in which Lightning stores the entries of a sharded checkpoint other than the model and
/// optimizers.
inline const std::string kLightningMetadataFile = "meta.pt";

class DcpSource final : public TorchSource {
 public:
  explicit DcpSource(const PathProbe& probe);

  void retag(const Retags& retags, WriteTransaction& output,
             const ProgressCallback& on_progress) override;

 private:
  Blob get_item_range(const DcpStorageInfo& location, const std::string& name);

  /// `bytes` is the size of the item's tensor, or 0 for a non-tensor item.
  ZipReader open_item(const DcpStorageInfo& location, const std::string& name, int64_t bytes);

  Node add_item(const DcpItem& item);

  // In dcp_subclass.cc: tensor items that hold a tensor subclass, or a quantized tensor.

  /// Decodes the item as an opaque object. Returns nullopt if it is left to add_item(), whose
  /// tensor is read or rejected later.
  std::optional<Node> decode_special_tensor(const DcpItem& item);
  bool is_special_tensor(const DcpItem& item);
  std::optional<Node> merge_wrapper_shards(const DcpItem& item);

  Node decode_item(const DcpStorageInfo& location, const std::string& name);
  void add_lightning_metadata(Node& tree);
  void read_sidecar_file(const Path& path);
  void locate(TensorId id, size_t index, FileChunk& chunk) override;
  [[nodiscard]] int count_ranks() const;

  PathProbe directory_;
  AllocationLimit allocation_limit_;
  ZstdItemCache zstd_items_{blobs()};
  bool has_sidecar_ = false;
  std::vector<DcpItem> items_;
  std::map<TensorId, const DcpItem*> items_by_id_;
  std::map<std::string, FileId> files_;
  /// The archives of non-tensor items, by file and offset. Null for an item that contains no
  /// tensors.
  std::map<std::pair<std::string, int64_t>, std::unique_ptr<ZipReader>> values_;
};

}  // namespace ckpt::torch_format
