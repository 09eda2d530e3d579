// Rewrites the device tags in a file and leaves all other content unchanged.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "formats/pickle/input.h"
#include "formats/torch/torch_source.h"
#include "formats/zip/zip_reader.h"
#include "formats/zip/zip_writer.h"

namespace ckpt::torch_format {

/// Maps storages to their new devices.
class StorageDeviceMap {
 public:
  /// Throws kInvalid if `retags` maps tensors that share a storage to different devices.
  StorageDeviceMap(TorchSource& source, const Retags& retags);

  /// Returns nullopt if the tag is unchanged. A storage that no named tensor uses, such as a
  /// TorchScript constant, is remapped if all tensors of device `saved` map to one device.
  [[nodiscard]] std::optional<Device> get_new_device(std::optional<BlobId> storage,
                                                     Device saved) const;

 private:
  std::map<BlobId, std::optional<Device>> by_storage_;
  std::map<Device, std::optional<Device>> by_device_;
};

/// Returns the next pickle of `input` with new tags. `find` maps a storage key to its blob.
std::string retag_pickle(pickle::Input& input, const StorageDeviceMap& tags,
                         const std::function<BlobId(const std::string& key)>& find);

/// Appends a copy of `from` with new tags to `to`. Checksums are verified during the copy.
void retag_archive(ZipReader& from, Blobs& blobs, const StorageDeviceMap& tags, ZipWriter& to);

/// Returns a producer that copies blob `id`.
FilePlan::Producer make_blob_producer(Blobs& blobs, BlobId id);

}  // namespace ckpt::torch_format
