#include "storage/file_bytes.h"

#include <algorithm>

#include "base/strings.h"
#include "base/throw_error.h"

namespace ckpt {
namespace {

using Fetch = std::function<std::shared_ptr<const std::string>()>;

class MemoryFile final : public ReadableFile {
 public:
  MemoryFile(int64_t size, Fetch fetch) : size_(size), fetch_(std::move(fetch)) {}

  int64_t read(int64_t offset, std::span<std::byte> buffer, Access /*access*/) override {
    if (offset >= size_) return 0;
    return static_cast<int64_t>(
        fetch_()->copy(reinterpret_cast<char*>(buffer.data()), buffer.size(), offset));
  }
  int64_t size() override { return size_; }
  bool is_cached(int64_t /*offset*/, int64_t /*size*/) override { return true; }

 private:
  int64_t size_;
  Fetch fetch_;
};

}  // namespace

std::string read_bytes(ReadableFile& file, int64_t offset, int64_t size) {
  std::string bytes(size, '\0');
  bytes.resize(file.read(offset, std::as_writable_bytes(std::span(bytes)), Access::kCached));
  return bytes;
}

void write_and_close(WritableFile& file, std::string_view bytes) {
  file.write(0, std::as_bytes(std::span(bytes)), Access::kCached);
  file.sync_and_close();
}

std::shared_ptr<ReadableFile> make_memory_file(std::shared_ptr<const std::string> bytes) {
  const int64_t size = std::ssize(*bytes);
  return make_memory_file(size, [bytes = std::move(bytes)] { return bytes; });
}

std::shared_ptr<ReadableFile> make_memory_file(int64_t size, Fetch fetch) {
  return std::make_shared<MemoryFile>(size, std::move(fetch));
}

bool is_safe_relative_path(const std::string& name) {
  const Path path = name;
  return path.has_filename() && path.is_relative() && !std::ranges::contains(path, "..") &&
         !name.contains('\0');
}

void throw_file_changed(const Path& path) {
  throw_error(ErrorCode::kChanged, "{} changed while it was being read. Open it again.",
              quote_string(path.native()));
}

}  // namespace ckpt
