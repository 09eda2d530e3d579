// Field offsets are those of PKWARE's APPNOTE, section 4.3. minizip is not used, because Debian's
// ignores the zip64 fields, and so misplaces every record past 4 GiB.
#include "formats/zip/zip_reader.h"

#include <algorithm>

#include "base/strings.h"
#include "formats/pickle/input.h"
#include "formats/torch/common.h"

namespace ckpt::torch_format {
namespace {

constexpr std::string_view kInvalidDirectory = "invalid zip directory";

uint64_t read_integer(std::string_view bytes, size_t offset, size_t width) {
  require(offset + width <= bytes.size(), kInvalidDirectory);
  uint64_t number = 0;
  bytes.copy(reinterpret_cast<char*>(&number), width, offset);
  return number;
}

// Replaces each of `values` that equals UINT32_MAX with the next field of the zip64 extra record.
void apply_zip64_extra(std::string_view extra, std::initializer_list<uint64_t*> values) {
  constexpr uint64_t kZip64Field = 1;
  for (size_t offset = 0; offset + 4 <= extra.size();
       offset += 4 + read_integer(extra, offset + 2, 2)) {
    if (read_integer(extra, offset, 2) != kZip64Field) continue;
    const std::string_view zip64_record =
        extra.substr(offset + 4, read_integer(extra, offset + 2, 2));
    size_t field_index = 0;
    for (uint64_t* value : values) {
      if (*value == UINT32_MAX) *value = read_integer(zip64_record, 8 * field_index++, 8);
    }
    return;
  }
}

class DirectoryReader {
 public:
  DirectoryReader(ReadableFile& file, const Blob& archive)
      : file_(file), archive_(archive), size_(archive.size) {}

  std::vector<ZipEntry> read_entries() {
    const std::string directory = read_central_directory();
    std::vector<ZipEntry> entries;
    int64_t total_stored_bytes = 0;
    for (std::string_view remaining = directory; !remaining.empty();) {
      const Blob& blob = entries.emplace_back(consume_entry(remaining)).blob;
      total_stored_bytes += blob.deflated_size >= 0 ? blob.deflated_size : blob.size;
      require(total_stored_bytes <= archive_.size, "its zip entries overlap");
    }
    return entries;
  }

 private:
  [[nodiscard]] bool is_inside(uint64_t offset, uint64_t count) const {
    return offset <= size_ && count <= size_ - offset;
  }

  std::string read_range(uint64_t offset, uint64_t count) {
    require(is_inside(offset, count) && count <= pickle::kMaxBytes, kInvalidDirectory);
    std::string bytes = read_bytes(file_, archive_.offset + static_cast<int64_t>(offset),
                                   static_cast<int64_t>(count));
    if (bytes.size() < count) throw_parse_error(ErrorCode::kDamaged, "is truncated");
    return bytes;
  }

  // Reads the central directory, which the end record locates. Only a comment may follow that
  // record.
  std::string read_central_directory() {
    constexpr uint64_t kEndBytes = 22;
    constexpr uint64_t kLocatorBytes = 20;
    for (const uint64_t comment : {0, UINT16_MAX}) {
      const uint64_t count = std::min(size_, kEndBytes + comment);
      const std::string tail = read_range(size_ - count, count);
      const size_t offset = count < kEndBytes ? SIZE_MAX : tail.rfind("PK\5\6", count - kEndBytes);
      if (offset == SIZE_MAX) continue;
      const uint64_t end = size_ - count + offset;
      const std::string locator =
          end >= kLocatorBytes ? read_range(end - kLocatorBytes, kLocatorBytes) : "";
      if (!locator.starts_with("PK\6\7")) {
        return read_range(read_integer(tail, offset + 16, 4), read_integer(tail, offset + 12, 4));
      }
      const std::string zip64_record = read_range(read_integer(locator, 8, 8), 56);
      require(zip64_record.starts_with("PK\6\6"), kInvalidDirectory);
      return read_range(read_integer(zip64_record, 48, 8), read_integer(zip64_record, 40, 8));
    }
    throw_parse_error(ErrorCode::kDamaged, "is truncated or corrupt: its zip directory is missing");
  }

  ZipEntry consume_entry(std::string_view& remaining) {
    constexpr size_t kEntryBytes = 46;
    constexpr size_t kHeaderBytes = 30;
    constexpr uint64_t kDeflate = 8;
    const size_t name_size = read_integer(remaining, 28, 2);
    const size_t extra_size = read_integer(remaining, 30, 2);
    const size_t length = kEntryBytes + name_size + extra_size + read_integer(remaining, 32, 2);
    require(remaining.starts_with("PK\1\2") && length <= remaining.size(), kInvalidDirectory);
    const std::string_view entry = remaining.substr(0, length);
    remaining.remove_prefix(length);

    std::string name(entry.substr(kEntryBytes, name_size));
    const uint64_t method = read_integer(entry, 10, 2);
    if ((read_integer(entry, 8, 2) & 1) != 0 || (method != 0 && method != kDeflate)) {
      throw pickle::ParseError(ErrorCode::kInvalid,
                               fmt::format("has the zip entry {}, which is encrypted or compressed "
                                           "with something other than deflate",
                                           quote_string(name)),
                               "Extract the archive and zip it again.");
    }
    uint64_t stored_size = read_integer(entry, 20, 4);
    uint64_t size = read_integer(entry, 24, 4);
    uint64_t offset = read_integer(entry, 42, 4);
    apply_zip64_extra(entry.substr(kEntryBytes + name_size, extra_size),
                      {&size, &stored_size, &offset});
    const std::string header = read_range(offset, kHeaderBytes);
    offset += kHeaderBytes + read_integer(header, 26, 2) + read_integer(header, 28, 2);
    if (!header.starts_with("PK\3\4") || !is_inside(offset, stored_size) ||
        (method == kDeflate ? size > INT64_MAX / 64 : size != stored_size)) {
      throw_malformed_file(fmt::format("invalid zip entry {}", quote_string(name)));
    }

    Blob blob{archive_.file, archive_.offset + static_cast<int64_t>(offset),
              static_cast<int64_t>(size), name};
    // PyTorch writes a CRC of 0 when checksums are disabled.
    if (const uint64_t crc = read_integer(entry, 16, 4)) blob.crc32 = static_cast<uint32_t>(crc);
    if (method == kDeflate) blob.deflated_size = static_cast<int64_t>(stored_size);
    blob.memory = archive_.memory;
    return {std::move(name), std::move(blob)};
  }

  ReadableFile& file_;
  const Blob& archive_;
  uint64_t size_;
};

}  // namespace

std::vector<ZipEntry> read_zip_directory(ReadableFile& file, const Blob& archive) {
  return DirectoryReader(file, archive).read_entries();
}

}  // namespace ckpt::torch_format
