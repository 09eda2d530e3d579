#include "storage/object/object_writer.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/strings.h"
#include "base/throw_error.h"
#include "storage/staging.h"

namespace ckpt {
namespace {

constexpr int64_t kMaxUploadPartCount = 10'000;
// Leaves capacity for bytes beyond those that were reserved.
constexpr int64_t kMaxReservedPartCount = 9'000;
// Each concurrent write takes up to three parts of memory, including its caller's buffer.
constexpr int kMaxConcurrentWrites = 18;

}  // namespace

ObjectWriter::ObjectWriter(ObjectStore& store, std::string key)
    : store_(store), key_(std::move(key)), part_bytes_(store.get_limits().request_bytes) {}

ObjectWriter::~ObjectWriter() {
  if (upload_) run_ignoring_errors([&] { store_.abort_upload(*upload_); });
}

StorageLimits ObjectWriter::get_limits() const {
  StorageLimits limits = store_.get_limits();
  limits.concurrency = std::min(limits.concurrency, kMaxConcurrentWrites);
  return limits;
}

void ObjectWriter::reserve(int64_t size) {
  const std::lock_guard guard(mutex_);
  if (size_ == 0) part_bytes_ *= 1 + size / (part_bytes_ * kMaxReservedPartCount);
}

void ObjectWriter::write(int64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const int64_t part_index = offset / part_bytes_;
    const int64_t part_offset = offset % part_bytes_;
    const int64_t count = std::min<int64_t>(std::ssize(bytes), part_bytes_ - part_offset);
    std::unique_lock lock(mutex_);
    size_ = std::max(size_, offset + count);
    written_bytes_ += count;
    if (count == part_bytes_) {
      lock.unlock();
      upload_part(part_index, bytes.first(count));
    } else {
      PartBuffer& part = partial_parts_[part_index];
      if (!part.bytes) part.bytes = acquire_buffer();
      lock.unlock();
      std::memcpy(part.bytes.get() + part_offset, bytes.data(), count);
      lock.lock();
      part.filled_bytes += count;
      if (part.filled_bytes == part_bytes_) {
        Buffer buffer = std::move(part.bytes);
        partial_parts_.erase(part_index);
        lock.unlock();
        upload_part(part_index, {buffer.get(), static_cast<size_t>(part_bytes_)});
        lock.lock();
        unused_buffers_.push_back(std::move(buffer));
      }
    }
    offset += count;
    bytes = bytes.subspan(count);
  }
}

ObjectWriter::Buffer ObjectWriter::acquire_buffer() {
  if (unused_buffers_.empty()) return std::make_unique_for_overwrite<std::byte[]>(part_bytes_);
  Buffer buffer = std::move(unused_buffers_.back());
  unused_buffers_.pop_back();
  return buffer;
}

void ObjectWriter::upload_part(int64_t part_index, std::span<const std::byte> bytes) {
  if (part_index >= kMaxUploadPartCount) {
    throw_error(
        ErrorCode::kIo,
        "cannot write {}: it exceeds the limit of {} parts of {} bytes. Save from more ranks, or "
        "without compression.",
        quote_string(key_), kMaxUploadPartCount, part_bytes_);
  }
  std::unique_lock lock(mutex_);
  const MultipartUpload upload = upload_ ? *upload_ : upload_.emplace(store_.create_upload(key_));
  lock.unlock();
  std::string etag = store_.upload_part(upload, static_cast<int>(part_index) + 1, bytes);
  lock.lock();
  part_etags_.resize(std::max<size_t>(part_etags_.size(), part_index + 1));
  part_etags_[part_index] = std::move(etag);
}

std::span<const std::byte> ObjectWriter::get_last_part() const {
  if (partial_parts_.empty()) return {};
  const PartBuffer& part = partial_parts_.begin()->second;
  return {part.bytes.get(), static_cast<size_t>(part.filled_bytes)};
}

void ObjectWriter::flush() {
  if (written_bytes_ != size_) {
    throw_error(ErrorCode::kInvalid,
                "cannot write {}: {} bytes were written to a file of {} bytes.", quote_string(key_),
                written_bytes_, size_);
  }
  unused_buffers_.clear();
  if (size_ < part_bytes_ || partial_parts_.empty()) return;
  upload_part(size_ / part_bytes_, get_last_part());
  partial_parts_.clear();
}

bool ObjectWriter::publish(const Precondition& precondition) {
  if (upload_) {
    if (!store_.complete_upload(*upload_, part_etags_, precondition)) return false;
    upload_.reset();
    return true;
  }
  const std::span<const std::byte> bytes = get_last_part();
  if (store_.put_object(key_, bytes, precondition)) return true;
  // The first attempt may have succeeded without a response.
  const std::optional<ObjectInfo> info = store_.head_object(key_);
  if (!info || info->size != size_) return false;
  std::vector<std::byte> stored(bytes.size());
  return stored.empty() ||
         (store_.get_range(key_, info->etag, 0, stored) && std::ranges::equal(stored, bytes));
}

}  // namespace ckpt
