#include "formats/training/auxiliary_files.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <nlohmann/json.hpp>
#include <ranges>

#include "base/parallel.h"
#include "base/strings.h"
#include "base/throw_error.h"
#include "codec/digest.h"
#include "formats/blobs.h"
#include "formats/json.h"
#include "storage/file_bytes.h"

namespace ckpt {
namespace {

constexpr int64_t kMaxJsonFileBytes = 256 << 20;
constexpr int kMaxJsonFileDepth = 64;
constexpr int64_t kAuxiliaryReadBytes = 4 << 20;
constexpr int64_t kMaxDigestBlockBytes = 16 << 20;

struct NonFiniteNumber {
  std::string_view token;
  double value;
};

constexpr std::array<NonFiniteNumber, 3> kNonFiniteNumbers = {
    {{"NaN", std::numeric_limits<double>::quiet_NaN()},
     {"Infinity", std::numeric_limits<double>::infinity()},
     {"-Infinity", -std::numeric_limits<double>::infinity()}}};

// Returns the file's text, with each non-finite number replaced by a string of a zero character and
// its token.
std::string read_standard_json(const PathProbe& probe) {
  const std::string text = read_bytes(*probe.file, 0, probe.size);
  std::string result;
  result.reserve(text.size());
  bool is_in_string = false;
  for (std::string_view rest = text; !rest.empty();) {
    const auto number = is_in_string
                            ? kNonFiniteNumbers.end()
                            : std::ranges::find_if(kNonFiniteNumbers, [&](const auto& entry) {
                                return rest.starts_with(entry.token);
                              });
    if (number != kNonFiniteNumbers.end()) {
      result += fmt::format(R"("\u0000{}")", number->token);
      rest.remove_prefix(number->token.size());
      continue;
    }
    if (rest[0] == '"') is_in_string = !is_in_string;
    const std::string_view unit = rest.substr(0, rest[0] == '\\' ? 2 : 1);
    result += unit;
    rest.remove_prefix(unit.size());
  }
  return result;
}

}  // namespace

Node read_json_file(const PathProbe& probe) {
  const std::string quoted_path = quote_string(probe.path.native());
  if (!probe.file)
    throw_error(ErrorCode::kDamaged, "{} is missing. {}", quoted_path, kDownloadHint);
  if (probe.size > kMaxJsonFileBytes) {
    throw_error(ErrorCode::kInvalid, "{} has {} bytes, and the limit for a JSON file is {}.",
                quoted_path, probe.size, kMaxJsonFileBytes);
  }
  const std::string text = read_standard_json(probe);
  Node json;
  try {
    json = parse_json(text, kMaxJsonFileDepth);
  } catch (const Error& error) {
    throw_error(error.code(), "{} {}. {}", quoted_path, error.what(), kDownloadHint);
  }
  for_each_node(Kind::kString, json, [](Node& node) {
    for (const auto& [token, value] : kNonFiniteNumbers) {
      if (!node.text.starts_with('\0') || node.text.substr(1) != token) continue;
      node = {Kind::kFloat, std::bit_cast<int64_t>(value)};
    }
  });
  return json;
}

void check_auxiliary_file(const PathProbe& probe, const ProgressCallback& on_progress) {
  if (!probe.file) throw_file_changed(probe.path);
  if (probe.path.extension() == ".json" && probe.size <= kMaxJsonFileBytes) {
    if (!nlohmann::json::accept(read_standard_json(probe))) {
      throw_error(ErrorCode::kDamaged, "{} is not valid JSON. {}",
                  quote_string(probe.path.native()), kDownloadHint);
    }
    if (on_progress) on_progress(probe.size);
    return;
  }
  for (int64_t offset = 0; offset < probe.size; offset += kAuxiliaryReadBytes) {
    const int64_t byte_count = std::ssize(read_bytes(*probe.file, offset, kAuxiliaryReadBytes));
    if (on_progress) on_progress(byte_count);
  }
}

FileChecksums::FileChecksums(const PathProbe& directory)
    : storage_(directory.storage), directory_(directory.path) {
  if (!directory.contains(kChecksumsFileName)) return;
  const PathProbe probe(storage_, directory_ / kChecksumsFileName);
  const std::string quoted_path = quote_string(probe.path.native());
  const Node json = read_json_file(probe);
  const auto require = [&](bool condition, std::string_view key) {
    if (condition) return;
    throw_error(ErrorCode::kDamaged, "{} has no valid {}. {}", quoted_path, quote_string(key),
                kDownloadHint);
  };
  const auto get_value = [&](const Node& dict, std::string_view key, Kind kind) {
    const Node* value = dict.find(key);
    require(value != nullptr && value->kind == kind, key);
    return value;
  };
  if (const int64_t version = get_value(json, "version", Kind::kInt)->number; version != 1) {
    throw_error(ErrorCode::kVersion,
                "{} has version {}, and this release reads version 1. Upgrade libckpt.",
                quoted_path, version);
  }
  has_training_state_ = get_value(json, "has_training_state", Kind::kBool)->number != 0;
  block_size_ = get_value(json, "block_size", Kind::kInt)->number;
  require(block_size_ > 0 && block_size_ <= kMaxDigestBlockBytes, "block_size");
  const std::vector<Node>& files = get_value(json, "files", Kind::kDict)->children;
  for (size_t i = 0; i < files.size(); i += 2) {
    require(is_safe_relative_path(files[i].text), "files");
    Entry entry{get_value(files[i + 1], "size", Kind::kInt)->number,
                get_value(files[i + 1], "digests", Kind::kList)->children};
    const int64_t block_count = entry.size > 0 ? (entry.size - 1) / block_size_ + 1 : 0;
    require(std::ssize(entry.digests) == block_count, "digests");
    files_.emplace(files[i].text, std::move(entry));
  }
}

std::vector<std::string> FileChecksums::list_files() const {
  return files_ | std::views::keys | std::ranges::to<std::vector>();
}

void FileChecksums::check_file(const std::string& name, const ProgressCallback& on_progress) const {
  if (!contains(name)) return;
  const Entry& entry = files_.at(name);
  const std::string quoted_path = quote_string((directory_ / name).native());
  const std::unique_ptr<ReadableFile> file = storage_.open(directory_ / name);
  if (!file) throw_error(ErrorCode::kDamaged, "{} is missing. {}", quoted_path, kDownloadHint);
  if (file->size() != entry.size) {
    throw_error(ErrorCode::kDamaged, "{} has {} bytes, but {} lists {}. {}", quoted_path,
                file->size(), kChecksumsFileName, entry.size, kDownloadHint);
  }
  const auto check_block = [&](size_t block, size_t /*worker*/) {
    const int64_t offset = static_cast<int64_t>(block) * block_size_;
    const Digest digest = compute_digest(read_bytes(*file, offset, block_size_));
    if (fmt::format("{:016x}{:016x}", digest.high, digest.low) == entry.digests[block].text) return;
    throw_error(ErrorCode::kDamaged,
                "{} is corrupt: the block at offset {} does not match its digest. {}", quoted_path,
                offset, kDownloadHint);
  };
  parallel_for(entry.digests.size(), get_cpu_worker_count(), on_progress, check_block);
}

}  // namespace ckpt
