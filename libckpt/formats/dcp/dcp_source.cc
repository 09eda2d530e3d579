#include "formats/dcp/dcp_source.h"

#include <algorithm>
#include <charconv>
#include <set>

#include "base/strings.h"
#include "formats/dcp/dcp_tree.h"
#include "formats/pickle/input.h"
#include "formats/torch/sidecar.h"
#include "formats/torch/torch_source.h"
#include "storage/staging.h"

namespace ckpt::torch_format {
namespace {

std::string read_index_file(Blobs& blobs, const Path& path) {
  const FileId file = blobs.add_file(path);
  if (blobs.file_size(file) > pickle::kMaxBytes) {
    throw_parse_error(ErrorCode::kInvalid, "is larger than {} MiB, which is the limit",
                      pickle::kMaxBytes >> 20);
  }
  return blobs.read_all(blobs.add({file, 0, blobs.file_size(file), std::string(kDcpIndexName)}));
}

}  // namespace

DcpSource::DcpSource(const PathProbe& probe) : TorchSource(probe, "dcp"), directory_(probe) {
  std::string index = read_index_file(blobs(), directory_.path / kDcpIndexName);
  const std::string sidecar = make_sidecar_name(index) + ".pt";
  items_ = read_dcp_index(std::move(index), allocation_limit_);
  // Opening all files now detects missing or truncated ones, and keeps them readable if the
  // checkpoint is overwritten.
  for (const DcpItem& item : items_) {
    for (const DcpStorageInfo& location : item.locations) get_item_range(location, item.name);
  }
  has_sidecar_ = probe.contains(sidecar);
  if (has_sidecar_) {
    read_sidecar_file(directory_.path / sidecar);
    return;
  }
  DcpTree builder(allocation_limit_);
  for (const DcpItem& item : items_) {
    std::optional<Node> value =
        item.tensor ? decode_special_tensor(item) : decode_item(item.locations[0], item.name);
    builder.insert(item, value ? std::move(*value) : add_item(item));
  }
  Node tree = builder.finish();
  if (probe.contains(kLightningMetadataFile) && tree.kind == Kind::kDict)
    add_lightning_metadata(tree);
  finish(std::move(tree), count_ranks());
}

Blob DcpSource::get_item_range(const DcpStorageInfo& location, const std::string& name) {
  auto iterator = files_.find(location.file);
  if (iterator == files_.end()) {
    iterator =
        files_.emplace(location.file, blobs().add_file(directory_.path / location.file)).first;
  }
  const int64_t size = blobs().file_size(iterator->second);
  if (location.offset < 0 || location.size < 0 || location.offset > size ||
      location.size > size - location.offset) {
    throw_error(ErrorCode::kDamaged,
                "{} is truncated: it ends at byte {}, before the end of {}. {}",
                quote_string((directory_.path / location.file).native()), size, quote_string(name),
                kDownloadHint);
  }
  return {iterator->second, location.offset, location.size, name};
}

ZipReader DcpSource::open_item(const DcpStorageInfo& location, const std::string& name,
                               int64_t bytes) {
  constexpr int64_t kAllowance = 64 << 20;
  Blob range = get_item_range(location, name);
  if (location.is_zstd) {
    range.memory = zstd_items_.open(blobs().add(range), bytes + kAllowance);
    range.offset = 0;
    range.size = range.memory->size();
    allocation_limit_.charge(bytes == 0 ? range.size : 0);
  }
  return {blobs(), range};
}

Node DcpSource::add_item(const DcpItem& item) {
  std::vector<FileChunk> chunks;
  chunks.reserve(item.boxes.size());
  for (const Box& box : item.boxes) chunks.push_back({box});
  const TensorId id = add_tensor(*item.tensor, std::move(chunks), item.name);
  items_by_id_[id] = &item;
  return Node::tensor(id);
}

Node DcpSource::decode_item(const DcpStorageInfo& location, const std::string& name) {
  return with_path_context(directory_.path / location.file, [&] {
    const auto [iterator, is_new] = values_.try_emplace({location.file, location.offset});
    require(is_new, "two items have the same offset");
    auto zip = std::make_unique<ZipReader>(open_item(location, name, 0));
    allocation_limit_.charge(zip->entries().size() * sizeof(Blob));
    Graph graph;
    const Value& root = *read_pickle(zip->read("data.pkl"), graph, allocation_limit_);
    Node value = Decoder(*this, allocation_limit_, zip->storages("data/")).decode(root, name);
    if (!is_plain(value)) iterator->second = std::move(zip);
    return value;
  });
}

void DcpSource::add_lightning_metadata(Node& tree) {
  DcpStorageInfo location{kLightningMetadataFile};
  location.size = blobs().file_size(get_item_range(location, {}).file);
  Node extras = decode_item(location, {});
  allocation_limit_.charge_for_names(extras);
  std::set<Node> existing_keys;
  for (size_t i = 0; i < tree.children.size(); i += 2) existing_keys.insert(tree.children[i]);
  for (size_t i = 0; extras.kind == Kind::kDict && i < extras.children.size(); i += 2) {
    if (existing_keys.contains(extras.children[i])) continue;
    tree.add(std::move(extras.children[i]), std::move(extras.children[i + 1]));
  }
}

// A storage key is "<item>/<key>" for a storage in a DCP item, and "<key>" for one in the sidecar
// file.
void DcpSource::read_sidecar_file(const Path& path) {
  const FileId file = blobs().add_file(path);
  with_path_context(path, [&] {
    ZipReader zip(blobs(), {file, 0, blobs().file_size(file)});
    std::map<size_t, ZipReader> opened;
    const auto find = [&](const std::string& key) {
      const size_t slash = key.find('/');
      if (slash == std::string::npos) return zip.blob("data/" + key);
      size_t index = SIZE_MAX;
      std::from_chars(key.data(), key.data() + slash, index);
      require(index < items_.size() && items_[index].locations.size() == 1,
              "invalid libckpt sidecar metadata");
      const DcpItem& item = items_[index];
      return with_path_context(directory_.path / item.locations[0].file, [&] {
        if (!opened.contains(index))
          opened.emplace(index, open_item(item.locations[0], item.name, 0));
        return opened.at(index).blob("data" + key.substr(slash));
      });
    };
    std::set<int64_t> added_items;
    read_sidecar(*this, allocation_limit_, {find}, zip.read("data.pkl"), [&](int64_t index) {
      require(index >= 0 && index < std::ssize(items_) && items_[index].tensor &&
                  added_items.insert(index).second,
              "invalid libckpt sidecar metadata");
      return add_item(items_[index]);
    });
  });
}

void DcpSource::locate(TensorId id, size_t index, FileChunk& chunk) {
  const DcpItem& item = *items_by_id_.at(id);
  with_path_context(directory_.path / item.locations[index].file, [&] {
    const DType& dtype = item.tensor->dtype;
    zstd_items_.reserve_for_tensor(item.tensor->bytes());
    ZipReader zip =
        open_item(item.locations[index], item.name, count_elements(chunk.box.shape) * dtype.size);
    Graph graph;
    AllocationLimit allocation_limit;
    const Value& root = *read_pickle(zip.read("data.pkl"), graph, allocation_limit);
    const std::optional<PickledSubclass> subclass = as_subclass(root);
    const std::optional<PickledTensor> found = subclass ? subclass->elements : as_tensor(root);
    if (!found && root.call) {
      const std::string_view type = subclass ? subclass->class_name : root.callee();
      throw pickle::ParseError(
          ErrorCode::kInvalid,
          fmt::format("holds {} as a {}, whose inner tensors libckpt cannot assemble from {}",
                      quote_string(item.name), quote_string(type.substr(0, 200)),
                      item.locations.size() > 1 ? "several shards" : "a compressed item"),
          "Exclude it, or load it with torch.distributed.checkpoint and save it with libckpt.");
    }
    if (!found || found->dtype != dtype || found->shape != chunk.box.shape) {
      throw_parse_error(ErrorCode::kDamaged,
                        "has an item for {} whose type or shape differs from the index",
                        quote_string(item.name));
    }
    Box box = std::move(chunk.box);
    chunk = found->chunk(zip.blob("data/" + found->storage.key), zip.is_big_endian());
    chunk.box = std::move(box);
  });
}

// Data files are named __<rank>_<number>.distcp.
int DcpSource::count_ranks() const {
  int highest = 0;
  for (const auto& [name, file] : files_) {
    uint16_t rank = 0;
    if (name.starts_with("__")) std::from_chars(&name[2], name.data() + name.size(), rank);
    highest = std::max<int>(highest, rank);
  }
  return highest + 1;
}

bool is_dcp(const PathProbe& probe) {
  const auto is_data = [](const std::string& name) { return name.ends_with(".distcp"); };
  // While a commit is moving files, data files without an index do not indicate corruption.
  if (std::ranges::any_of(probe.names, is_data) && !probe.contains(kJournalName)) return true;
  if (!probe.contains(kDcpIndexName)) return false;
  const PathProbe index(probe.storage, probe.path / kDcpIndexName);
  return index.head.contains("state_dict_metadata");
}

std::unique_ptr<TorchSource> open_dcp(const PathProbe& probe) {
  if (!probe.contains(kDcpIndexName) && probe.contains("__0.metadata")) {
    throw_error(
        ErrorCode::kInvalid,
        "{} was saved by DCP with use_collectives=False, which leaves an index for each rank and "
        "no global index. Load it with DCP on the same number of ranks, and save it again.",
        quote_string(probe.path.native()));
  }
  if (!probe.contains(kDcpIndexName)) {
    throw_error(
        ErrorCode::kDamaged,
        "{} has DCP's data files but no {}. That file is hidden, and written last: the save did "
        "not finish, or a copy omitted it.",
        quote_string(probe.path.native()), kDcpIndexName);
  }
  const PathProbe index(probe.storage, probe.path / kDcpIndexName);
  if (index.file && !index.head.starts_with('\x80')) throw_unknown_file(index);
  return with_path_context(index.path, [&] { return std::make_unique<DcpSource>(probe); });
}

std::vector<std::string> list_dcp_files(const PathProbe& probe) {
  std::vector<std::string> names;
  if (probe.contains(kDcpIndexName)) names.emplace_back(kDcpIndexName);
  for (const std::string& name : probe.names) {
    if (name.ends_with(".distcp") || name == kLightningMetadataFile ||
        (name.starts_with("libckpt-") && name.ends_with(".pt"))) {
      names.push_back(name);
    }
  }
  return names;
}

}  // namespace ckpt::torch_format
