#include "support/memory_object_store.h"

#include <algorithm>
#include <utility>

#include "base/throw_error.h"

namespace ckpt::test {
namespace {

std::string copy_to_string(std::span<const std::byte> bytes) {
  return bytes.empty() ? ""
                       : std::string(reinterpret_cast<const char*>(bytes.data()), bytes.size());
}

}  // namespace

void MemoryObjectStore::apply_change(const std::function<void()>& change) {
  before_change();
  {
    const std::lock_guard guard(mutex_);
    change();
  }
  after_change();
}

MemoryObjectStore::Upload& MemoryObjectStore::get_upload(const MultipartUpload& upload) {
  if (!uploads_.contains(upload.id)) throw_error(ErrorCode::kIo, "{}: NoSuchUpload", upload.key);
  return uploads_.at(upload.id);
}

std::optional<std::string> MemoryObjectStore::store_object(const std::string& key,
                                                           std::string bytes,
                                                           const Precondition& precondition) {
  if (precondition && *precondition != (objects_.contains(key) ? objects_[key].etag : "")) {
    return std::nullopt;
  }
  return (objects_[key] = {std::move(bytes), std::to_string(++next_id_)}).etag;
}

std::optional<ObjectInfo> MemoryObjectStore::head_object(const std::string& key) {
  const std::lock_guard guard(mutex_);
  if (!objects_.contains(key)) return std::nullopt;
  return ObjectInfo{std::ssize(objects_[key].bytes), objects_[key].etag, object_age};
}

bool MemoryObjectStore::get_range(const std::string& key, const std::string& etag, int64_t offset,
                                  std::span<std::byte> buffer) {
  const std::lock_guard guard(mutex_);
  if (!objects_.contains(key) || objects_[key].etag != etag) return false;
  if (buffer.empty() || objects_[key].bytes.copy(reinterpret_cast<char*>(buffer.data()),
                                                 buffer.size(), offset) != buffer.size()) {
    throw_error(ErrorCode::kIo, "{}: InvalidRange", key);
  }
  return true;
}

ObjectListing MemoryObjectStore::list_objects(const std::string& prefix, bool recursive) {
  const std::lock_guard guard(mutex_);
  ObjectListing listing;
  for (const auto& [key, object] : objects_) {
    if (!key.starts_with(prefix)) continue;
    const size_t slash = recursive ? std::string::npos : key.find('/', prefix.size());
    if (slash == std::string::npos) {
      listing.keys.push_back(key);
    } else if (!std::ranges::contains(listing.prefixes, key.substr(0, slash + 1))) {
      listing.prefixes.push_back(key.substr(0, slash + 1));
    }
  }
  return listing;
}

std::optional<std::string> MemoryObjectStore::put_object(const std::string& key,
                                                         std::span<const std::byte> bytes,
                                                         const Precondition& precondition) {
  std::optional<std::string> etag;
  apply_change([&] { etag = store_object(key, copy_to_string(bytes), precondition); });
  return etag;
}

bool MemoryObjectStore::copy_object(const std::string& from, const std::string& to) {
  bool exists = false;
  apply_change([&] {
    exists = objects_.contains(from);
    if (exists) store_object(to, objects_[from].bytes, {});
  });
  return exists;
}

// A batch is not atomic.
void MemoryObjectStore::delete_objects(std::span<const std::string> keys) {
  for (const std::string& key : keys) apply_change([&] { objects_.erase(key); });
}

void MemoryObjectStore::delete_object_if_unchanged(const std::string& key,
                                                   const std::string& etag) {
  apply_change([&] {
    if (objects_.contains(key) && objects_[key].etag == etag) objects_.erase(key);
  });
}

MultipartUpload MemoryObjectStore::create_upload(const std::string& key) {
  MultipartUpload upload{key};
  apply_change([&] { uploads_[upload.id = std::to_string(++next_id_)] = {key}; });
  return upload;
}

std::string MemoryObjectStore::upload_part(const MultipartUpload& upload, int part_number,
                                           std::span<const std::byte> bytes) {
  apply_change([&] { get_upload(upload).parts[part_number] = copy_to_string(bytes); });
  return std::to_string(part_number);
}

bool MemoryObjectStore::complete_upload(const MultipartUpload& upload,
                                        std::span<const std::string> part_etags,
                                        const Precondition& precondition) {
  bool is_complete = false;
  apply_change([&] {
    std::map<int, std::string>& parts = get_upload(upload).parts;
    std::string bytes;
    for (int number = 1; number <= std::ssize(part_etags); ++number) {
      const bool has_valid_size =
          number == std::ssize(part_etags)
              ? parts[number].size() <= parts[1].size()
              : parts[number].size() == parts[1].size() && std::ssize(parts[1]) >= part_bytes_;
      if (!has_valid_size || part_etags[number - 1] != std::to_string(number)) {
        throw_error(ErrorCode::kIo, "{}: InvalidPart {}", upload.key, number);
      }
      bytes += parts[number];
    }
    is_complete = store_object(upload.key, std::move(bytes), precondition).has_value();
    if (is_complete) uploads_.erase(upload.id);
  });
  return is_complete;
}

void MemoryObjectStore::abort_upload(const MultipartUpload& upload) {
  apply_change([&] { uploads_.erase(upload.id); });
}

std::vector<MultipartUpload> MemoryObjectStore::list_uploads(const std::string& prefix) {
  const std::lock_guard guard(mutex_);
  std::vector<MultipartUpload> found;
  for (const auto& [id, upload] : uploads_) {
    if (upload.key.starts_with(prefix)) found.push_back({upload.key, id});
  }
  return found;
}

}  // namespace ckpt::test
