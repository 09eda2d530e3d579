#include "formats/native/native_source.h"

#include <algorithm>
#include <utility>

#include "base/strings.h"
#include "base/throw_error.h"
#include "formats/native/manifest_file.h"
#include "formats/native/native_index.h"
#include "formats/native/verify.h"
#include "formats/ranges.h"

namespace ckpt {
namespace {

class NativeSource final : public Source {
 public:
  NativeSource(Storage& storage, const Path& directory, Manifest manifest, int64_t manifest_size)
      : manifest_(std::move(manifest)),
        parts_(storage, directory, manifest_),
        index_(manifest_, parts_),
        info_{directory,
              "ckpt",
              kFormatVersion,
              fmt::format("{:016x}", manifest_.id),
              static_cast<int>(manifest_.value_pages.size()),
              std::ssize(manifest_.parts) + 1,
              manifest_size} {
    for (const Part& part : manifest_.parts) info_.stored_bytes += part.size;
  }

  [[nodiscard]] const SourceInfo& info() const override { return info_; }
  [[nodiscard]] const Node& tree() const override { return manifest_.tree; }
  [[nodiscard]] const TensorInfo& tensor(TensorId id) const override {
    return index_.get_tensor(id);
  }
  [[nodiscard]] int64_t chunk_count(TensorId id) const override { return index_.count_chunks(id); }

  void read(std::span<const Read> reads, const ReadOptions& options) override {
    std::vector<BlockRead> blocks;
    blocks.reserve(reads.size());
    for (const Read& read : reads) {
      check_read(read, tensor(read.tensor));
      const size_t first = blocks.size();
      index_.find_blocks(read.tensor, read.into.box, read.name, &read.into, blocks);
      const bool can_share = options.shared && read.tensor < std::ssize(manifest_.tensors);
      for (BlockRead& block : std::span(blocks).subspan(first)) {
        block.is_shared = can_share && (block.is_shared || read.replicated);
      }
    }
    read_blocks(std::move(blocks), parts_, options);
  }

  std::vector<Error> verify(const ProgressCallback& on_progress) override {
    return verify_native(*this, manifest_, index_, parts_, on_progress);
  }

  [[nodiscard]] bool has_checksums() const override { return true; }

  [[nodiscard]] bool is_compressed() override {
    const auto has_codec = [](const Chunk& chunk) { return chunk.codec != Codec::kNone; };
    for (uint32_t index = 0; index < manifest_.pages.size(); ++index) {
      if (std::ranges::any_of(index_.load_page(index, {}).chunks, has_codec)) return true;
    }
    return false;
  }

 private:
  const Node* find_stored_value(int64_t slot, int rank, const std::string& name) override {
    return index_.find_rank_value(slot, rank, name);
  }

  Manifest manifest_;
  PartFiles parts_;
  NativeIndex index_;
  SourceInfo info_;
};

[[noreturn]] void throw_no_checkpoint(Storage& storage, const Path& path) {
  const std::string quoted_path = quote_string(path.native());
  const FileType type = storage.get_file_type(path);
  if (type == FileType::kMissing) {
    throw_error(ErrorCode::kNotFound, "there is no checkpoint at {}: the path does not exist.",
                quoted_path);
  }
  if (type != FileType::kDirectory) {
    throw_error(ErrorCode::kInvalid,
                "{} is a file. Give the path of a libckpt checkpoint directory.", quoted_path);
  }
  if (std::ranges::any_of(storage.list_directory(path), is_part_name)) {
    throw_error(ErrorCode::kDamaged, "{} is missing. {}",
                quote_string((path / kManifestName).native()), kCorruptionHint);
  }
  throw_error(ErrorCode::kNotFound, "there is no checkpoint at {}: the directory has no {}.",
              quoted_path, kManifestName);
}

std::vector<std::string> list_native_files(const PathProbe& directory) {
  std::vector<std::string> names{std::string(kManifestName)};
  std::ranges::copy_if(directory.names, std::back_inserter(names), is_part_name);
  return names;
}

}  // namespace

std::unique_ptr<Source> open_native(const Path& path, Storage& storage) {
  const Path directory = resolve_path(path);
  int64_t size = 0;
  std::optional<Manifest> manifest = read_manifest(storage, directory, &size);
  if (!manifest) throw_no_checkpoint(storage, directory);
  return std::make_unique<NativeSource>(storage, directory, std::move(*manifest), size);
}

Format get_native_format() {
  return {.name = "ckpt",
          .detect = [](const PathProbe& probe) { return probe.contains(kManifestName); },
          .open = [](const PathProbe& probe) { return open_native(probe.path, probe.storage); },
          .members = list_native_files,
          .write = write_native,
          .index_name = kManifestName};
}

}  // namespace ckpt
