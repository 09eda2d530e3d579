#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <unordered_map>

#include "base/dtype_table.h"
#include "base/strings.h"
#include "base/throw_error.h"
#include "device/transfer_worker.h"
#include "formats/json.h"
#include "formats/ranges.h"
#include "formats/rank_buffers.h"
#include "formats/safetensors/safetensors.h"
#include "formats/tree_metadata.h"

namespace ckpt {
namespace {

constexpr int64_t kLengthBytes = 8;
// The arrays of a header are shapes and offsets. The limit leaves a margin over kMaxDimensions.
constexpr int64_t kMaxHeaderArraySize = 1024;
constexpr std::string_view kShardingKey = "DCP_SHARDING_INFO";

constexpr auto kTypes = std::to_array<SafetensorsType>({
    {"F32", "float32"},
    {"BF16", "bfloat16"},
    {"F16", "float16"},
    {"F64", "float64"},
    {"I64", "int64"},
    {"I32", "int32"},
    {"I16", "int16"},
    {"I8", "int8"},
    {"U64", "uint64"},
    {"U32", "uint32"},
    {"U16", "uint16"},
    {"U8", "uint8"},
    {"BOOL", "bool"},
    {"C64", "complex64"},
    {"F8_E4M3", "float8_e4m3fn"},
    {"F8_E4M3FNUZ", "float8_e4m3fnuz"},
    {"F8_E5M2", "float8_e5m2"},
    {"F8_E5M2FNUZ", "float8_e5m2fnuz"},
    {"F8_E8M0", "float8_e8m0fnu"},
    {kPackedCode, "float4_e2m1fn_x2"},
});

class HeaderReader {
 public:
  HeaderReader(Blobs& blobs, FileId file)
      : blobs_(blobs), file_(file), size_(blobs.file_size(file)) {}

  SafetensorsHeader read_header() {
    Node json = parse_header();
    SafetensorsHeader header;
    for (size_t i = 0; i < json.children.size(); i += 2) {
      const std::string& name = json.children[i].text;
      Node& entry = json.children[i + 1];
      if (name != "__metadata__") {
        header.entries.push_back(read_entry(name, entry));
      } else if (entry.kind == Kind::kDict) {
        header.metadata = std::move(entry);
      }
    }
    check_ranges();
    read_offsets(header);
    return header;
  }

 private:
  [[noreturn]] void throw_invalid_file(std::string_view problem,
                                       ErrorCode code = ErrorCode::kDamaged) const {
    throw_error(code, "{} {}.{}", quote_string(blobs_.path(file_).native()), problem,
                code == ErrorCode::kDamaged ? fmt::format(" {}", kDownloadHint) : "");
  }

  Node parse_header() {
    const std::shared_ptr<ReadableFile> file = blobs_.file(file_);
    uint64_t length = 0;
    file->read(0, std::as_writable_bytes(std::span(&length, 1)), Access::kCached);
    if (length > kMaxHeaderBytes) {
      throw_invalid_file(fmt::format("declares a header of {} bytes, and the limit is {}", length,
                                     kMaxHeaderBytes));
    }
    data_offset_ = kLengthBytes + static_cast<int64_t>(length);
    if (data_offset_ > size_) {
      throw_invalid_file(fmt::format(
          "is truncated: it has {} bytes, and its header ends at byte {}", size_, data_offset_));
    }
    const std::string text = read_bytes(*file, kLengthBytes, data_offset_ - kLengthBytes);
    Node header;
    try {
      header = parse_json(text, kMaxHeaderDepth, kMaxHeaderArraySize);
    } catch (const Error& error) {
      throw_invalid_file(fmt::format("has a header that {}", error.what()), error.code());
    }
    if (header.kind != Kind::kDict) throw_invalid_file("has a header that is not a JSON object");
    return header;
  }

  Dims read_integers(const Node& entry, std::string_view key, const std::string& name) const {
    const Node* list = entry.find(key);
    const auto is_count = [](const Node& n) { return n.kind == Kind::kInt && n.number >= 0; };
    if (list == nullptr || list->kind != Kind::kList ||
        !std::ranges::all_of(list->children, is_count)) {
      throw_invalid_file(fmt::format("is corrupt: {} has no valid {}", quote_string(name), key));
    }
    Dims found;
    for (const Node& item : list->children) found.push_back(item.number);
    return found;
  }

  SafetensorsHeader::Entry read_entry(const std::string& name, const Node& entry) {
    const Node* code = entry.find("dtype");
    if (code == nullptr)
      throw_invalid_file(fmt::format("is corrupt: {} has no dtype", quote_string(name)));
    const auto* type = std::ranges::find(kTypes, code->text, &SafetensorsType::code);
    TensorInfo info;
    info.shape = read_integers(entry, "shape", name);
    const bool packed = code->text == kPackedCode;
    if (type == kTypes.end() || (packed && (info.shape.empty() || info.shape.back() % 2 != 0))) {
      throw_invalid_file(
          fmt::format("holds {} as {} {}, for which PyTorch has no type", quote_string(name),
                      quote_string(code->text), format_shape(info.shape)),
          ErrorCode::kInvalid);
    }
    if (packed) info.shape.back() /= 2;
    info.dtype = find_dtype(type->dtype).value();
    const Dims range = read_integers(entry, "data_offsets", name);
    if (!is_valid_shape(info) || range.size() != 2 || range[1] - range[0] != info.bytes()) {
      throw_invalid_file(fmt::format("is corrupt: {} is {} {}, which does not match its offsets {}",
                                     quote_string(name), type->dtype, format_shape(info.shape),
                                     format_shape(range)));
    }
    if (range[1] > size_ - data_offset_) {
      throw_invalid_file(fmt::format("is truncated: it has {} bytes, but {} ends at byte {}", size_,
                                     quote_string(name),
                                     static_cast<uint64_t>(data_offset_) + range[1]));
    }
    ranges_.emplace_back(range[0], range[1]);
    const BlobId blob = blobs_.add({file_, data_offset_ + range[0], info.bytes(), name});
    Dims offset(info.shape.size());
    return {name, std::move(info), blob, std::move(offset)};
  }

  // DCP's metadata entry is JSON of the form {name: {"saved_offsets": [...]}}.
  void read_offsets(SafetensorsHeader& header) const {
    const Node* text = header.metadata.find(kShardingKey);
    if (text == nullptr) return;
    Node sharding;
    try {
      sharding = parse_json(text->text, kMaxHeaderDepth, kMaxHeaderArraySize);
    } catch (const Error& error) {
      throw_invalid_file(fmt::format("has a metadata entry {} that {}", kShardingKey, error.what()),
                         error.code());
    }
    std::unordered_map<std::string_view, const Node*> by_name;
    for (size_t i = 0; sharding.kind == Kind::kDict && i < sharding.children.size(); i += 2) {
      by_name[sharding.children[i].text] = &sharding.children[i + 1];
    }
    for (SafetensorsHeader::Entry& entry : header.entries) {
      const auto iterator = by_name.find(entry.name);
      if (iterator == by_name.end()) continue;
      entry.offset = read_integers(*iterator->second, "saved_offsets", entry.name);
    }
    header.has_offsets = true;
    erase_entry(header.metadata, Node::string(kShardingKey));
  }

  void check_ranges() {
    std::ranges::sort(ranges_);
    ranges_.emplace_back(size_ - data_offset_, size_ - data_offset_);
    int64_t end = 0;
    for (const auto& [next, next_end] : ranges_) {
      if (next != end) {
        throw_invalid_file(fmt::format("is corrupt: {} byte {}",
                                       next < end ? "two tensors overlap at" : "no tensor covers",
                                       data_offset_ + std::min(next, end)));
      }
      end = next_end;
    }
  }

  Blobs& blobs_;
  FileId file_;
  int64_t size_;
  int64_t data_offset_ = 0;  // The offset of the first byte after the header.
  std::vector<std::pair<int64_t, int64_t>> ranges_;
};

// Compares two tensors. Tied tensors are stored under each name, and another tool may have modified
// one copy.
bool are_equal(Source& source, TensorId a, TensorId b) {
  constexpr int64_t kHalfBytes = StagingBuffer::kBytes / 2;
  const TensorInfo& info = source.tensor(a);
  if (info.dtype != source.tensor(b).dtype || info.shape != source.tensor(b).shape) return false;
  const int size = info.dtype.size;
  const Box full_box = Box::from_shape(info.shape);
  std::atomic<bool> equal = true;
  const auto compare = [&](size_t task, TransferWorker& worker) {
    if (!equal) return;
    const int64_t begin = static_cast<int64_t>(task) * kHalfBytes;
    const int64_t end = std::min(begin + kHalfBytes, info.bytes());
    read_elements(source, a, full_box, begin / size, end / size, worker.buffer(), {});
    read_elements(source, b, full_box, begin / size, end / size, worker.buffer() + kHalfBytes, {});
    if (std::memcmp(worker.buffer(), worker.buffer() + kHalfBytes, end - begin) != 0) equal = false;
  };
  run_transfers((info.bytes() + kHalfBytes - 1) / kHalfBytes, {}, {}, {}, compare);
  return equal;
}

// Binds `description` to the tensors in `flat`. Returns false if their names differ, because
// another tool added or removed tensors and kept the metadata.
bool bind_tree_metadata(TreeMetadata& tree_metadata, FileSource& source, const Node& flat) {
  std::unordered_map<std::string_view, TensorId> unmatched;
  for (size_t i = 0; i < flat.children.size(); i += 2) {
    if (flat.children[i + 1].kind != Kind::kTensor) return false;
    unmatched.emplace(flat.children[i].text, flat.children[i + 1].number);
  }
  std::vector<TensorId> ids;
  for (const TreeMetadata::Entry& entry : tree_metadata.tensors) {
    const auto found = unmatched.extract(entry.name);
    if (!found) return false;
    ids.push_back(found.mapped());
  }
  if (!unmatched.empty()) return false;
  for (size_t i = 0; i < ids.size(); ++i) {
    const TreeMetadata::Entry& entry = tree_metadata.tensors[i];
    source.edit_tensor(ids[i]).devices = entry.devices;
    source.edit_tensor(ids[i]).role = entry.role;
    if (entry.tied_to >= 0 && are_equal(source, ids[i], ids[entry.tied_to])) {
      ids[i] = ids[entry.tied_to];
    }
  }
  for_each_node(Kind::kTensor, tree_metadata.tree,
                [&](Node& leaf) { leaf.number = ids[leaf.number]; });
  unpack_rank_buffers(source, tree_metadata.tree);
  return true;
}

bool detect(const PathProbe& probe) {
  const std::string& head = probe.head;
  if (head.size() <= kLengthBytes || head[7] != 0) return false;
  const size_t brace = head.find_first_not_of(" \t\r\n", kLengthBytes);
  if (brace == std::string::npos || head[brace] != '{') return false;
  const size_t next = head.find_first_not_of(" \t\r\n", brace + 1);
  return next == std::string::npos || head[next] == '"' || head[next] == '}';
}

std::unique_ptr<Source> open_file(const PathProbe& probe) {
  auto source = std::make_unique<FileSource>(probe, "safetensors");
  finish_safetensors(*source, read_safetensors(*source, 0));
  return source;
}

}  // namespace

std::span<const SafetensorsType> get_safetensors_types() { return kTypes; }

SafetensorsHeader read_safetensors_header(Blobs& blobs, FileId file) {
  return HeaderReader(blobs, file).read_header();
}

FlatTensors read_safetensors(FileSource& source, FileId file) {
  SafetensorsHeader header = read_safetensors_header(source.blobs(), file);
  const Path& path = source.blobs().path(file);
  // The first rank's offsets are all zero, so only its file name identifies it.
  bool is_partial = header.has_offsets && is_rank_shard_name(path.filename().native());
  FlatTensors flat{.metadata = std::move(header.metadata)};
  for (auto& [name, info, blob, offset] : header.entries) {
    is_partial |= std::ranges::any_of(offset, [](int64_t index) { return index != 0; });
    const Box box = Box::from_shape(info.shape);
    flat.tree.add(Node::string(name),
                  Node::tensor(source.add_tensor(std::move(info), {{box, blob}}, name)));
  }
  if (is_partial) {
    throw_error(
        ErrorCode::kInvalid,
        "{} holds only one rank's shards of its tensors, as HuggingFaceStorageWriter writes them "
        "with save_distributed=True. Give the directory that has all ranks' shard-*.safetensors "
        "files.",
        quote_string(path.native()));
  }
  return flat;
}

void finish_safetensors(FileSource& source, FlatTensors flat) {
  TreeMetadata tree_metadata;
  const Node* text = flat.metadata.find(kTreeMetadataKey);
  if (text != nullptr) tree_metadata = decode_tree_metadata(text->text, source.info().path);
  if (text == nullptr || !bind_tree_metadata(tree_metadata, source, flat.tree)) {
    tree_metadata = {std::move(flat.tree)};
  }

  Node file_metadata = Node::dict();
  for (size_t i = 0; i < flat.metadata.children.size(); i += 2) {
    const Node& key = flat.metadata.children[i];
    const Node& value = flat.metadata.children[i + 1];
    const bool is_default = key.text == "format" && value.text == "pt";
    if (value.kind == Kind::kString && key.text != kTreeMetadataKey && !is_default)
      file_metadata.add(key, value);
  }
  Node& tree = tree_metadata.tree;
  if (tree.kind == Kind::kDict && !file_metadata.children.empty() &&
      tree.find(Node::attribute(kMetadataAttribute)) == nullptr) {
    tree.add(Node::attribute(kMetadataAttribute), std::move(file_metadata));
  }
  source.finish(std::move(tree), tree_metadata.ranks);
}

Format safetensors_format() {
  return {"safetensors", {".safetensors"}, detect, open_file, nullptr, write_safetensors};
}

}  // namespace ckpt
