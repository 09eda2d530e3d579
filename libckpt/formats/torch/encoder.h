#pragma once

#include <functional>
#include <map>
#include <string>
#include <unordered_map>

#include "ckpt/state/source.h"
#include "formats/pickle/writer.h"
#include "formats/torch/common.h"

namespace ckpt::torch_format {

/// Returns the storage key for tensor `id`. `name` is any of the tensor's names.
using StorageKeyCallback = std::function<std::string(TensorId id, const std::string& name)>;

/// Builds the values that torch.save would pickle for a tree without object or per-rank nodes.
class Encoder {
 public:
  /// `weights_only=True` rejects NumPy's classes. Unless `keep_numpy` is set, arrays become tensors
  /// and NumPy scalars become Python scalars where an equivalent exists.
  Encoder(Source& source, StorageKeyCallback get_storage_key, pickle::Dialect dialect,
          bool keep_numpy)
      : source_(source),
        get_storage_key_(std::move(get_storage_key)),
        dialect_(dialect),
        keep_numpy_(keep_numpy) {}

  /// Throws kInvalid, naming the entry, for a value that PyTorch cannot represent.
  Value* encode(const Node& node, const std::string& name);
  std::string write(const Value& root);

  /// Encodes tensor `id`, or one box of it, with the dtype and shape in `info`.
  Value* encode_dense_tensor(TensorId id, const TensorInfo& info, bool requires_grad,
                             const std::string& name);

  [[nodiscard]] Graph& graph() { return graph_; }
  Value* intern_global(std::string_view module, std::string_view name);
  Value* intern_string(const std::string& text);

  /// Whether decoding the values would give the same tree.
  [[nodiscard]] bool is_exact() const { return exact_; }

  /// Whether `torch.load(weights_only=True)` accepts all encoded values.
  [[nodiscard]] bool is_weights_only_safe();

 private:
  Values encode_children(const Node& node, const std::string& name);
  Value* encode_list(const Node& node, const std::string& name);
  Value* encode_dict(const Node& node, const std::string& name);
  Value* encode_record(const Node& node, const std::string& name);
  Value* encode_object(const Node& node, const std::string& name);

  Value* encode_tensor(const Node& node, const std::string& name);
  Value* encode_storage(TensorId id, const TensorInfo& info, const DType* type,
                        const std::string& name);
  Value* encode_host_value(const Node& node, const std::string& name);
  Value* encode_numpy_record(const Node& node, const std::string& name);
  Value* encode_numpy_dtype(const Node& descriptor, const std::string& name);
  Value* encode_numpy_array(Value* dtype, Value* shape, Value* data);

  Source& source_;
  StorageKeyCallback get_storage_key_;
  pickle::Dialect dialect_;
  bool keep_numpy_;
  bool exact_ = true;
  int object_depth_ = 0;
  int64_t inline_bytes_ = 0;
  Graph graph_;
  std::unordered_map<std::string, Value*> globals_;
  std::unordered_map<std::string, Value*> strings_;
  std::map<std::pair<TensorId, std::string>, Value*> tensors_;
  std::unordered_map<const Value*, const Value*> substitutions_;  // Keyed by persistent id.
};

[[noreturn]] void throw_unwritable(const std::string& name, std::string_view reason);

}  // namespace ckpt::torch_format
