#pragma once

#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <unordered_map>
#include <unordered_set>

#include "formats/torch/numpy.h"
#include "formats/torch/tensors.h"
#include "formats/torch/torch_source.h"

namespace ckpt::torch_format {

/// Converts pickled values to the nodes that saving the same values would produce, and adds their
/// tensors to a source. A value without a node type becomes an opaque "pickle" record.
class Decoder {
 public:
  Decoder(TorchSource& source, AllocationLimit& allocation_limit, Storages storages)
      : source_(source), allocation_limit_(allocation_limit), storages_(std::move(storages)) {}

  /// The graph of `value` must outlive this object. `name` is used in error messages.
  Node decode(const Value& value, const std::string& name = {});

  /// Adds a tensor directly, without a pickled value. Identical views of one storage are tied.
  Node add_tensor(const PickledTensor& tensor, const std::string& name);

 private:
  using OptionalNode = std::optional<Node>;

  Node decode_value(const Value& value);
  OptionalNode decode_container(const Value& value);
  OptionalNode decode_call(const Value& value);
  OptionalNode decode_list(std::string_view type, Kind kind, const Values& items);
  OptionalNode decode_dict(std::string_view type, const Values& entries);
  OptionalNode decode_ordered_dict(const Value& value);
  OptionalNode decode_deque(const Value& value);

  // Values that are also extracted from opaque objects: tensors, arrays and other records.
  OptionalNode decode_extractable(const Value& value);
  OptionalNode decode_small_record(const Value& value);
  OptionalNode decode_array(const Value& value);
  OptionalNode decode_array_tensor(const Value& value);
  Node add_storage_view(const PickledTensor& tensor);
  Node add_in_memory_tensor(const Value& value, const DType& dtype, const Dims& shape,
                            std::string bytes, Dims strides, std::string_view presented_as);
  Node decode_opaque(const Value& value);

  [[nodiscard]] std::string get_current_name();

  TorchSource& source_;
  AllocationLimit& allocation_limit_;
  Storages storages_;
  std::string root_name_;
  std::vector<const Node*> path_;  // The containers being decoded, outermost first.
  std::unordered_set<const Value*> ancestors_;
  int depth_ = 0;
  std::map<std::tuple<BlobId, int64_t, Dims, Dims, std::string, uint16_t>, TensorId> views_;
  std::unordered_map<const Value*, Node> in_memory_;
};

/// Parses a pickle of a PyTorch file, and raises `allocation_limit` in proportion to its size.
Value* read_pickle(std::string bytes, Graph& graph, AllocationLimit& allocation_limit);

/// Returns the state dict of a pickled script module: its attributes and those of its submodules,
/// under dotted names. `_metadata` lists the submodules. For a module compiled from Python, only
/// attributes that contain tensors are included.
Node decode_script_module(const Value& module, Decoder& decoder, AllocationLimit& allocation_limit);

}  // namespace ckpt::torch_format
