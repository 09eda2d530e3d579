// Directories of HuggingFaceStorageWriter(save_distributed=True). They have no index: each file's
// metadata gives the offsets of its shards, and a tensor's shape is their bounding box. The files
// record neither the full shapes nor the rank count, and removing the last rank from a valid split
// leaves a valid split, so a directory that lacks all files of its last ranks cannot be detected.
#include <algorithm>
#include <charconv>
#include <map>
#include <optional>
#include <set>

#include "base/strings.h"
#include "base/throw_error.h"
#include "formats/safetensors/safetensors.h"

namespace ckpt {
namespace {

// The numbers in "shard-<shard>-model-<file>-of-<file_count>.safetensors", all counted from 1.
struct ShardFileName {
  int shard = 0;  // The rank plus 1.
  int file = 0;   // A value of the writer's fqn_to_index_mapping. It may also be 0.
  int file_count = 0;
};

// Consumes `prefix` and a non-negative decimal number from `text`.
bool consume_number(std::string_view& text, std::string_view prefix, int& number) {
  if (!text.starts_with(prefix)) return false;
  const auto [end, error] = std::from_chars(text.begin() + prefix.size(), text.end(), number);
  text = {end, text.end()};
  return error == std::errc() && number >= 0 && number <= kMaxSavedRanks;
}

std::optional<ShardFileName> parse_shard_file_name(std::string_view name) {
  ShardFileName parsed;
  const bool is_valid = consume_number(name, "shard-", parsed.shard) && parsed.shard > 0 &&
                        consume_number(name, "-model-", parsed.file) &&
                        consume_number(name, "-of-", parsed.file_count) &&
                        name.ends_with(".safetensors");
  return is_valid ? std::optional(parsed) : std::nullopt;
}

class RankShardReader {
 public:
  explicit RankShardReader(const PathProbe& directory)
      : directory_(directory), source_(std::make_unique<FileSource>(directory, "safetensors")) {}

  std::unique_ptr<Source> read_directory() {
    for (const std::string& name : directory_.names) {
      if (const auto parsed = parse_shard_file_name(name))
        add_file(directory_.path / name, *parsed);
    }
    check_file_numbers();
    check_last_shards();
    Node tree = Node::dict();
    for (ShardedTensor& tensor : tensors_) {
      tree.add(Node::string(tensor.name), Node::tensor(add_tensor(tensor)));
    }
    source_->finish(std::move(tree), rank_count_);
    return std::move(source_);
  }

 private:
  struct ShardedTensor {
    std::string name;
    TensorInfo info;
    std::map<std::pair<Dims, Dims>, BlobId> shards{};  // By offset and shape. Replicas count once.
    int file = 0;
    int last_shard_number = 0;
    bool has_empty_shard = false;
  };

  // Every file number up to the count in the names must exist for some rank.
  void check_file_numbers() const {
    for (int file = 1; file <= file_count_; ++file) {
      if (shard_numbers_by_file_.contains(file)) continue;
      throw_error(
          ErrorCode::kDamaged,
          "{} has no shard-*-model-{:05}-of-{:05}.safetensors. Copy the entire directory again. "
          "If the save's fqn_to_index_mapping left that number unused, consolidate the files with "
          "PyTorch.",
          quote_string(directory_.path.native()), file, file_count_);
    }
  }

  // Detects a last rank that lacks only some of its files. If one tensor is split over all ranks,
  // the mesh has rank_count_ ranks, so the shard count of every tensor divides rank_count_ unless
  // its last shards are empty.
  void check_last_shards() const {
    const auto is_split_over = [](const ShardedTensor& tensor, int rank_count) {
      return std::ssize(tensor.shards) == rank_count && tensor.last_shard_number == rank_count;
    };
    if (std::ranges::none_of(tensors_, [&](const ShardedTensor& tensor) {
          return is_split_over(tensor, rank_count_);
        }))
      return;
    for (const ShardedTensor& tensor : tensors_) {
      const int shard_count = tensor.last_shard_number;
      if (tensor.has_empty_shard || !is_split_over(tensor, shard_count) ||
          rank_count_ % shard_count == 0 ||
          shard_numbers_by_file_.at(tensor.file).contains(shard_count + 1))
        continue;
      throw_error(
          ErrorCode::kDamaged,
          "{} has no shard-{:05}-model-{:05}-of-{:05}.safetensors, so {} has shards of only {} of "
          "{} ranks. Copy the entire directory again.",
          quote_string(directory_.path.native()), shard_count + 1, tensor.file, file_count_,
          quote_string(tensor.name), shard_count, rank_count_);
    }
  }

  void add_file(const Path& path, const ShardFileName& name) {
    if (!shard_numbers_by_file_.empty() && name.file_count != file_count_) {
      throw_error(
          ErrorCode::kDamaged,
          "{} is one of {} files per rank, but another file beside it is one of {}. The files "
          "come from different saves: remove those of the older one.",
          quote_string(path.native()), name.file_count, file_count_);
    }
    file_count_ = name.file_count;
    rank_count_ = std::max(rank_count_, name.shard);
    shard_numbers_by_file_[name.file].insert(name.shard);
    Blobs& blobs = source_->blobs();
    const FileId file = blobs.add_file(path);
    if (read_bytes(*blobs.file(file), 0, 4) == "PK\x03\x04") {
      throw_error(
          ErrorCode::kInvalid,
          "{} is not a safetensors file: HuggingFaceStorageWriter put pickled non-tensor values "
          "before its header, which PyTorch cannot read back either. Save only tensors with it.",
          quote_string(path.native()));
    }
    SafetensorsHeader header = read_safetensors_header(blobs, file);
    if (!header.has_offsets) {
      throw_error(
          ErrorCode::kInvalid,
          "{} is named like one rank's shards, but its metadata has no DCP_SHARDING_INFO with "
          "their offsets. To read it as full tensors, give the file instead of its directory.",
          quote_string(path.native()));
    }
    for (const SafetensorsHeader::Entry& entry : header.entries) add_shard(entry, path, name);
  }

  void add_shard(const SafetensorsHeader::Entry& entry, const Path& path,
                 const ShardFileName& name) {
    const auto [iterator, is_new] = indices_.try_emplace(entry.name, tensors_.size());
    if (is_new) tensors_.push_back({entry.name, entry.info});
    ShardedTensor& tensor = tensors_[iterator->second];
    const Dims& shape = entry.info.shape;
    const bool is_empty = count_elements(shape) == 0;
    tensor.file = name.file;
    tensor.last_shard_number = std::max(tensor.last_shard_number, name.shard);
    tensor.has_empty_shard |= is_empty;
    if (is_empty && !tensor.shards.empty()) return;
    // An empty shard's shape and offset do not constrain the full shape.
    if (tensor.shards.empty()) tensor.info = entry.info;
    if (is_empty) return;
    bool is_valid = entry.info.dtype == tensor.info.dtype && entry.offset.size() == shape.size() &&
                    tensor.info.shape.size() == shape.size();
    for (size_t dim = 0; is_valid && dim < shape.size(); ++dim) {
      int64_t end = 0;
      is_valid = !__builtin_add_overflow(entry.offset[dim], shape[dim], &end);
      tensor.info.shape[dim] = std::max(tensor.info.shape[dim], end);
    }
    if (!is_valid) {
      throw_error(
          ErrorCode::kDamaged,
          "the shard of {} in {} does not match that tensor's other shards in dtype or dimensions. "
          "The files may come from different saves: copy the entire directory again.",
          quote_string(entry.name), quote_string(path.native()));
    }
    tensor.shards.try_emplace({entry.offset, shape}, entry.blob);
  }

  TensorId add_tensor(ShardedTensor& tensor) {
    std::vector<FileChunk> chunks;
    chunks.reserve(tensor.shards.size());
    for (const auto& [box, blob] : tensor.shards) chunks.push_back({{box.first, box.second}, blob});
    return source_->add_tensor(std::move(tensor.info), std::move(chunks), tensor.name);
  }

  const PathProbe& directory_;
  std::unique_ptr<FileSource> source_;
  std::vector<ShardedTensor> tensors_;
  std::map<std::string, size_t> indices_;
  std::map<int, std::set<int>> shard_numbers_by_file_;
  int file_count_ = 0;
  int rank_count_ = 1;
};

}  // namespace

bool is_rank_shard_name(std::string_view name) { return parse_shard_file_name(name).has_value(); }

Format rank_shards_format() {
  const auto detect_directory = [](const PathProbe& probe) {
    return std::ranges::any_of(probe.names, is_rank_shard_name) && !has_standard_model_file(probe);
  };
  const auto open_directory = [](const PathProbe& probe) {
    return RankShardReader(probe).read_directory();
  };
  return {"rank shards", {}, detect_directory, open_directory};
}

}  // namespace ckpt
