#include <map>

#include "formats/pickle/reader.h"
#include "formats/torch/decoder.h"
#include "formats/torch/retag.h"
#include "formats/torch/torch_source.h"

namespace ckpt::torch_format {
namespace {

using namespace std::string_view_literals;

constexpr int64_t kLegacyVersion = 1001;

// Each storage is an 8-byte element count followed by the elements. The element size is recorded
// only in the persistent ids.
std::map<std::string, BlobId> find_storages(FileSource& source, Graph& graph, const Value& keys,
                                            int64_t offset) {
  std::map<std::string, int> element_sizes;
  for (size_t i = 0; i < graph.size(); ++i) {
    if (graph[i].kind != ValueKind::kPersistent) continue;
    const PickledStorage storage = as_storage(graph[i]);
    element_sizes.emplace(storage.key, storage.dtype.size);
  }
  Blobs& blobs = source.blobs();
  std::map<std::string, BlobId> found;
  for (const Value* key : keys.items) {
    const auto iterator = element_sizes.find(key->text);
    require(iterator != element_sizes.end() && !found.contains(key->text),
            "invalid list of storages");
    const std::string name = "storage " + key->text;
    const uint64_t count =
        pickle::Input(blobs.read_all(blobs.add({0, offset, 8, name}))).read_integer(8);
    require(count < INT64_MAX / 64, "invalid storage size");
    const int64_t size = static_cast<int64_t>(count) * iterator->second;
    found[key->text] = blobs.add({0, offset + 8, size, name});
    offset += 8 + size;
  }
  return found;
}

void skip_header(pickle::Input& input) {
  Graph graph;
  pickle::read(input, graph);
  require(pickle::read(input, graph)->number == kLegacyVersion, "invalid version");
  pickle::read(input, graph);  // System information. The data is always little-endian.
}

class LegacySource final : public TorchSource {
 public:
  explicit LegacySource(const PathProbe& probe) : TorchSource(probe, "torch", /*version=*/0) {
    pickle::Input input(*probe.file, 0, probe.size);
    skip_header(input);
    Graph graph;
    const Value& root = *pickle::read(input, graph);
    const Value& keys = *pickle::read(input, graph);
    normalize_legacy_objects(graph);
    by_key_ = find_storages(*this, graph, keys, static_cast<int64_t>(input.position()));
    AllocationLimit allocation_limit;
    allocation_limit.add_allowance(input.position());
    Node tree = Decoder(*this, allocation_limit, {make_storage_lookup()}).decode(root);
    allocation_limit.charge_for_names(tree);
    finish(std::move(tree));
  }

  void retag(const Retags& retags, WriteTransaction& output,
             const ProgressCallback& on_progress) override {
    const int64_t size = blobs().file_size(0);
    const std::shared_ptr<ReadableFile> file = blobs().file(0);
    pickle::Input input(*file, 0, size);
    skip_header(input);
    FilePlan plan;
    plan.add_bytes(std::string(input.consumed()));
    plan.add_bytes(retag_pickle(input, StorageDeviceMap(*this, retags), make_storage_lookup()));
    const auto rest = static_cast<int64_t>(input.position());
    plan.add_produced(
        size - rest,
        make_blob_producer(blobs(), blobs().add({0, rest, size - rest, "the storages"})));
    plan.write(*output.create_index_file(), *this, on_progress);
  }

 private:
  std::function<BlobId(const std::string&)> make_storage_lookup() {
    return [this](const std::string& key) {
      require(by_key_.contains(key), "invalid list of storages");
      return by_key_.at(key);
    };
  }

  std::map<std::string, BlobId> by_key_;
};

}  // namespace

bool is_legacy(const PathProbe& probe) {
  // The magic number as text (protocols 0 and 1), or as LONG1 after an optional FRAME.
  return probe.head.starts_with("L119547037146038801333356L\n") ||
         (probe.head.starts_with('\x80') &&
          probe.head.substr(0, 23).find("\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"sv) !=
              std::string::npos);
}

std::unique_ptr<TorchSource> open_legacy(const PathProbe& probe) {
  return with_path_context(probe.path, [&] { return std::make_unique<LegacySource>(probe); });
}

}  // namespace ckpt::torch_format
