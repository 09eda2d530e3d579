#include "formats/zip/zip_reader.h"

#include "base/strings.h"
#include "formats/pickle/input.h"
#include "formats/torch/common.h"

namespace ckpt::torch_format {

ZipReader::ZipReader(Blobs& blobs, const Blob& archive)
    : ZipReader(blobs.get_blob_file(archive), archive) {
  attach(blobs);
}

ZipReader::ZipReader(const std::shared_ptr<ReadableFile>& file, const Blob& archive)
    : entries_(read_zip_directory(*file, archive)), ids_(entries_.size(), -1) {
  for (size_t i = 0; i < entries_.size(); ++i) {
    const std::string& name = entries_[i].name;
    require(indices_by_name_.emplace(name, i).second, "two zip entries have the same name");
    const size_t slash = name.find('/') + 1;
    if (name.substr(slash) == "data.pkl" && !contains("data.pkl"))
      directory_ = name.substr(0, slash);
  }
}

bool ZipReader::contains(std::string_view record) const {
  return indices_by_name_.contains(directory_ + std::string(record));
}

BlobId ZipReader::blob(std::string_view record) {
  const auto iterator = indices_by_name_.find(directory_ + std::string(record));
  if (iterator == indices_by_name_.end()) {
    throw_parse_error(ErrorCode::kDamaged, "lacks the record {}",
                      quote_string(record.substr(0, 100)));
  }
  return get_entry_blob(iterator->second);
}

BlobId ZipReader::get_entry_blob(size_t index) {
  if (ids_[index] < 0) ids_[index] = blobs_->add(entries_[index].blob);
  return ids_[index];
}

std::string ZipReader::read(std::string_view record) {
  // Pickles compress by about 10:1. The allowance admits small ones that are mostly zeros.
  constexpr int64_t kMaxRatio = 100;
  constexpr int64_t kAllowance = 4 << 20;
  const BlobId id = blob(record);
  const Blob& record_blob = (*blobs_)[id];
  if (record_blob.size > pickle::kMaxBytes ||
      (record_blob.deflated_size >= 0 &&
       record_blob.size > kAllowance + kMaxRatio * record_blob.deflated_size)) {
    throw_parse_error(
        ErrorCode::kInvalid,
        "has a record {} of {} bytes. The limit is {} MiB, and {} times its compressed size",
        quote_string(record), record_blob.size, pickle::kMaxBytes >> 20, kMaxRatio);
  }
  return blobs_->read_all(id);
}

bool ZipReader::is_big_endian() {
  const std::string order = contains("byteorder") ? read("byteorder") : "little";
  require(order == "little" || order == "big", "invalid byte order");
  return order == "big";
}

Storages ZipReader::storages(const std::string& directory) {
  return {[this, directory](const std::string& key) { return blob(directory + key); },
          is_big_endian()};
}

}  // namespace ckpt::torch_format
