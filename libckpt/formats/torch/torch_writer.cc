#include "formats/torch/sidecar.h"
#include "formats/torch/writers.h"
#include "state/names.h"

namespace ckpt::torch_format {
namespace {

// Returns an upper estimate of the bytes that decoding the pickle of `node` charges to an
// AllocationLimit. `name_bytes` is the size of its full name.
int64_t estimate_decoding_bytes(const Source& source, const Node& node, int64_t name_bytes,
                                int depth) {
  // Pickled objects count as several levels each.
  if (depth > kMaxDepth / 2) return AllocationLimit::kMaxBytes;
  int64_t bytes = 2 * int64_t{sizeof(Node)} + 4 * std::ssize(node.text) + name_bytes;
  if (node.kind == Kind::kTensor) {
    bytes += 512 + 64 * std::ssize(source.tensor(node.number).shape) + name_bytes * depth;
  }
  for (size_t i = 0; i < node.children.size(); ++i) {
    const bool has_key = node.kind == Kind::kDict && i % 2 == 1;
    const int64_t key_bytes = has_key ? std::ssize(format_key_name(node.children[i - 1])) : 0;
    bytes +=
        estimate_decoding_bytes(source, node.children[i], name_bytes + key_bytes + 8, depth + 1);
  }
  return bytes;
}

// Whether the Decoder might reject the pickle of `source` for its depth or its expanded size.
bool may_exceed_decoder_limits(const Source& source, size_t pickle_bytes) {
  AllocationLimit allocation_limit;
  allocation_limit.add_allowance(pickle_bytes);
  return estimate_decoding_bytes(source, source.tree(), 0, 0) >= allocation_limit.remaining_bytes();
}

}  // namespace

std::string StorageTable::get_storage_key(TensorId id, const std::string& name) {
  const auto [iterator, is_new] = keys_.try_emplace(id, tensors_.size());
  if (is_new) tensors_.emplace_back(id, name);
  return std::to_string(iterator->second);
}

void StorageTable::finish_archive(ZipWriter& zip, std::string pickle,
                                  const std::optional<Box>& box) const {
  zip.add_bytes(kDirectory + "data.pkl", std::move(pickle));
  zip.add_bytes(kDirectory + "byteorder", "little");
  for (size_t key = 0; key < tensors_.size(); ++key) {
    zip.add_tensor(fmt::format("{}data/{}", kDirectory, key), tensors_[key].first,
                   tensors_[key].second, box);
  }
  zip.add_bytes(kDirectory + "version", "3\n");
  zip.end_archive();
}

void write_torch(Source& source, WriteTransaction& output, const FormatOptions& options) {
  const Node tree = make_upstream_tree(source);
  StorageTable storages;
  std::string pickle;
  bool is_exact = false;
  // NumPy values are converted only if that makes the file loadable with `weights_only=True`.
  for (const bool keep_numpy : {false, true}) {
    storages = {};
    Encoder encoder(source, storages.keys(), pickle::Dialect::kTorch, keep_numpy);
    const Value* root = encoder.encode(tree, "");
    is_exact = encoder.is_exact();
    if (!keep_numpy && !is_exact && !encoder.is_weights_only_safe()) continue;
    pickle = encoder.write(*root);
    break;
  }
  ZipWriter zip(source);
  // A file with a sidecar is read without decoding `pickle`, and write_sidecar() checks its limits.
  if (!is_exact || tree != source.tree() || may_exceed_decoder_limits(source, pickle.size())) {
    zip.add_bytes(kDirectory + make_sidecar_name(pickle) + ".pkl",
                  write_sidecar(source, storages.keys()));
  }
  storages.finish_archive(zip, std::move(pickle));
  zip.write(*output.create_index_file(), options.on_progress);
}

}  // namespace ckpt::torch_format
