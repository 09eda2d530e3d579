#include "formats/zip/zip_writer.h"

#include <algorithm>

namespace ckpt::torch_format {
namespace {

// A field with its maximum value indicates that the real value is in a zip64 record.
constexpr int64_t kMax32 = 0xffffffff;
constexpr int64_t kMax16 = 0xffff;
constexpr int kZip64Version = 45;
constexpr int kDosEpochDate = 0x21;  // 1980-01-01, so that the output is deterministic.

class FieldWriter {
 public:
  template <class... Numbers>
  FieldWriter& append_integers(size_t width, Numbers... numbers) {
    for (const uint64_t number : {static_cast<uint64_t>(numbers)...}) {
      bytes.append(reinterpret_cast<const char*>(&number), width);
    }
    return *this;
  }

  // Appends the fields that a local header and a central directory entry share.
  FieldWriter& append_common_fields(int64_t size, bool zip64) {
    constexpr int kCrcFollows = 1 << 3;
    constexpr int kUtf8 = 1 << 11;
    return append_integers(2, zip64 ? kZip64Version : 20, kUtf8 | (size > 0 ? kCrcFollows : 0), 0,
                           0, kDosEpochDate);
  }

  std::string bytes;
};

std::string encode_zip64_extra(int64_t size, int64_t header_offset) {
  FieldWriter values;
  if (size >= kMax32) values.append_integers(8, size, size);
  if (header_offset >= kMax32) values.append_integers(8, header_offset);
  return values.bytes.empty()
             ? ""
             : FieldWriter().append_integers(2, 1, values.bytes.size()).bytes + values.bytes;
}

}  // namespace

bool ZipWriter::Record::needs_zip64() const { return size >= kMax32 || header_offset >= kMax32; }

void ZipWriter::begin_record(std::string name, int64_t size) {
  constexpr int64_t kHeaderBytes = 30;
  const Record& record =
      records_.emplace_back(Record{std::move(name), size, plan_.size() - archive_offset_});
  std::string extra = encode_zip64_extra(size, record.header_offset);
  const int64_t end =
      record.header_offset + kHeaderBytes + std::ssize(record.name) + std::ssize(extra) + 4;
  const int64_t padding = (alignment_ - end % alignment_) % alignment_;
  extra +=
      FieldWriter().append_integers(2, 'F' | 'B' << 8, padding).bytes + std::string(padding, '\0');
  FieldWriter header;
  header.append_integers(4, 0x04034b50)
      .append_common_fields(size, record.needs_zip64())
      .append_integers(4, 0, 0, 0);
  plan_.add_bytes(header.append_integers(2, record.name.size(), extra.size()).bytes + record.name +
                  extra);
}

void ZipWriter::end_record(size_t segment) {
  Record& record = records_.back();
  record.segment = segment;
  if (record.size == 0) return;
  plan_.put_crc(plan_.size() + 4, segment);
  FieldWriter descriptor;
  descriptor.append_integers(4, 0x08074b50, 0)
      .append_integers(record.needs_zip64() ? 8 : 4, record.size, record.size);
  plan_.add_bytes(std::move(descriptor.bytes));
}

void ZipWriter::add_bytes(std::string name, std::string bytes) {
  begin_record(std::move(name), std::ssize(bytes));
  end_record(plan_.add_bytes(std::move(bytes)));
}

void ZipWriter::add_tensor(std::string name, TensorId id, std::string tensor_name,
                           const std::optional<Box>& box) {
  const TensorInfo& info = source_.tensor(id);
  begin_record(std::move(name), count_elements(box ? box->shape : info.shape) * info.dtype.size);
  end_record(plan_.add_tensor(source_, id, std::move(tensor_name), box));
}

void ZipWriter::add_produced(std::string name, int64_t size, FilePlan::Producer producer) {
  begin_record(std::move(name), size);
  end_record(plan_.add_produced(size, std::move(producer)));
}

void ZipWriter::end_archive() {
  const int64_t directory_offset = plan_.size() - archive_offset_;
  FieldWriter fields;
  for (const Record& record : records_) {
    const std::string extra = encode_zip64_extra(record.size, record.header_offset);
    const int64_t size = std::min(record.size, kMax32);
    fields.append_integers(4, 0x02014b50)
        .append_integers(2, kZip64Version)
        .append_common_fields(record.size, record.needs_zip64());
    plan_.put_crc(plan_.size() + std::ssize(fields.bytes), record.segment);
    fields.append_integers(4, 0, size, size);
    fields.append_integers(2, record.name.size(), extra.size(), 0, 0, 0)
        .append_integers(4, 0, std::min(record.header_offset, kMax32));
    fields.bytes += record.name + extra;
  }
  const int64_t count = std::ssize(records_);
  const int64_t size = std::ssize(fields.bytes);
  fields.append_integers(4, 0x06064b50)
      .append_integers(8, 44)
      .append_integers(2, kZip64Version, kZip64Version)
      .append_integers(4, 0, 0);
  fields.append_integers(8, count, count, size, directory_offset);
  fields.append_integers(4, 0x07064b50, 0)
      .append_integers(8, directory_offset + size)
      .append_integers(4, 1);
  fields.append_integers(4, 0x06054b50)
      .append_integers(2, 0, 0, std::min(count, kMax16), std::min(count, kMax16));
  fields.append_integers(4, std::min(size, kMax32), std::min(directory_offset, kMax32))
      .append_integers(2, 0);
  plan_.add_bytes(std::move(fields.bytes));
  archive_offset_ = plan_.size();
  records_.clear();
}

}  // namespace ckpt::torch_format
