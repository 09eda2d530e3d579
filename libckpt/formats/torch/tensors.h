// Decodes pickled PyTorch tensors and storages.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "formats/chunk_reader.h"
#include "formats/torch/common.h"

namespace ckpt::torch_format {

/// Locates the storages that a pickle refers to.
struct Storages {
  std::function<BlobId(const std::string& key)> find;
  bool big_endian = false;
};

struct PickledStorage {
  std::string key;
  DType dtype;
  bool is_typed = true;
  Device device;
  int64_t offset = 0;  ///< In bytes, like `size`. Old files have views of storages.
  int64_t size = 0;
};

struct PickledTensor {
  PickledStorage storage;
  DType dtype;
  Dims shape;
  Dims strides;  ///< In elements, like `offset`.
  int64_t offset = 0;
  uint16_t sign_flips = 0;
  std::string_view presented_as{};  ///< The `text` of its node.

  /// Returns the location of the elements within `blob`, the blob of the tensor's storage.
  [[nodiscard]] FileChunk chunk(BlobId blob, bool big_endian) const;

  /// Returns a uint8 tensor that covers all of `storage`.
  static PickledTensor from_storage_bytes(PickledStorage storage);
};

/// Whether `id` is the persistent id tuple of a storage.
bool is_storage_id(const Value& id);

/// Throws if the persistent id does not refer to a storage.
PickledStorage as_storage(const Value& persistent);

/// Returns nullopt unless `value` is a dense torch.Tensor or torch.nn.Parameter.
std::optional<PickledTensor> as_tensor(const Value& value);

/// An instance of a subclass of torch.Tensor.
struct PickledSubclass {
  std::string_view class_name;
  /// Set if the subclass has its own storage, or is known to wrap one tensor transparently.
  std::optional<PickledTensor> elements;
};

/// Returns nullopt unless `value` is an instance of a tensor subclass.
std::optional<PickledSubclass> as_subclass(const Value& value);

/// Rewrites the legacy encodings of object construction to their protocol 2 equivalents.
void normalize_legacy_objects(Graph& graph);

}  // namespace ckpt::torch_format
