#pragma once

#include <string>
#include <vector>

#include "formats/file_plan.h"

namespace ckpt::torch_format {

/// Writes a file of one or more zip archives in PyTorch's layout: records are uncompressed, aligned
/// and followed by their CRC. All offsets are computed first, so records are written in parallel,
/// which zip libraries do not support.
class ZipWriter {
 public:
  static constexpr int64_t kAlignment = 64;

  explicit ZipWriter(Source& source, int64_t alignment = kAlignment)
      : source_(source), alignment_(alignment) {}

  /// Each of these appends a record to the current archive.
  void add_bytes(std::string name, std::string bytes);
  void add_tensor(std::string name, TensorId id, std::string tensor_name,
                  const std::optional<Box>& box);
  void add_produced(std::string name, int64_t size, FilePlan::Producer producer);

  /// Appends the central directory. The next record starts a new archive.
  void end_archive();

  [[nodiscard]] int64_t size() const { return plan_.size(); }

  /// Writes and syncs all archives.
  void write(WritableFile& file, const ProgressCallback& on_progress) {
    plan_.write(file, source_, on_progress);
  }

 private:
  struct Record {
    std::string name;
    int64_t size = 0;
    int64_t header_offset = 0;  // The local header's offset within its archive.
    size_t segment = 0;         // The index of its data in the FilePlan.

    [[nodiscard]] bool needs_zip64() const;
  };

  void begin_record(std::string name, int64_t size);
  void end_record(size_t segment);

  Source& source_;
  int64_t alignment_;
  FilePlan plan_;
  int64_t archive_offset_ = 0;  // The offset of the current archive.
  std::vector<Record> records_;
};

}  // namespace ckpt::torch_format
