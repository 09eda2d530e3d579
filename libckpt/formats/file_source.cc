#include "formats/file_source.h"

#include <algorithm>
#include <bit>
#include <map>
#include <ranges>

#include "base/strings.h"
#include "base/throw_error.h"
#include "codec/digest.h"
#include "state/annotate.h"
#include "state/names.h"

namespace ckpt {
namespace {

constexpr int64_t kMaxTensorBytes = int64_t{1} << 60;

using BlobNames = std::map<BlobId, const std::string*>;

/// Appends blocks that only check bytes [begin, end) of the blob that starts at `blob_start`.
void add_check_blocks(const BlockRead& blob_start, int64_t begin, int64_t end, bool is_shared,
                      std::vector<BlockRead>& blocks) {
  for (; begin < end; begin += kBlockReadBytes) {
    BlockRead& block = blocks.emplace_back(blob_start);
    block.offset += begin;
    block.stored_size = std::min(kBlockReadBytes, end - begin);
    block.is_shared = is_shared;
  }
}

bool covers_blob(const FileChunk& chunk, int element_size, const Blob& blob) {
  const View view{nullptr, chunk.box, chunk.strides, element_size, {}};
  return view.is_dense() && view.bytes() == blob.size;
}

}  // namespace

// Treats a zero extent as one, because the product of the other extents is used for strides.
bool is_valid_shape(const TensorInfo& info) {
  int64_t bytes = info.dtype.size;
  for (const int64_t extent : info.shape) {
    if (extent < 0 || __builtin_mul_overflow(bytes, std::max<int64_t>(extent, 1), &bytes)) {
      return false;
    }
  }
  return info.shape.size() <= kMaxDimensions && (bytes <= kMaxTensorBytes || info.bytes() == 0) &&
         info.dtype.size <= 16 && std::has_single_bit(static_cast<unsigned>(info.dtype.size));
}

FileSource::FileSource(const PathProbe& probe, std::string_view format, int version)
    : info_{probe.path, std::string(format), version, {}}, blobs_(probe.storage) {
  if (probe.file) blobs_.add_file(probe.path, probe.file);
}

void FileSource::throw_tensor_error(const std::string& name, std::string_view problem) const {
  throw_error(ErrorCode::kDamaged, "{} is corrupt: {} {}. {}", quote_string(info_.path),
              format_entry_name(name), problem, kDownloadHint);
}

TensorId FileSource::add_tensor(TensorInfo info, std::vector<FileChunk> chunks,
                                const std::string& name) {
  if (!is_valid_shape(info)) throw_tensor_error(name, "has an invalid shape");
  if (info.devices.empty()) info.devices = {Device::host()};
  std::vector<Box> boxes;
  for (FileChunk& chunk : chunks) {
    if (!is_within_shape(chunk.box, info.shape))
      throw_tensor_error(name, "has a chunk outside its shape");
    if (chunk.blob >= 0) check_chunk(chunk, info.dtype.size, name);
    boxes.push_back(chunk.box);
  }
  if (!is_exact_cover(boxes, Box::from_shape(info.shape))) {
    throw_tensor_error(name, "is stored in chunks that overlap or leave gaps");
  }
  tensors_.push_back({std::move(info), std::move(chunks)});
  return std::ssize(tensors_) - 1;
}

TensorId FileSource::adopt(std::unique_ptr<Source> part, int64_t count) {
  const TensorId first = tensor_count();
  for (TensorId id = 0; id < count; ++id) {
    tensors_.push_back({part->tensor(id), {}, part.get(), id});
  }
  info_.files += part->info().files;
  info_.stored_bytes += part->info().stored_bytes;
  parts_.push_back(std::move(part));
  return first;
}

void FileSource::defer_checksums() {
  defers_checksums_ = true;
  for (const auto& part : parts_) part->defer_checksums();
}

void FileSource::check_chunk(FileChunk& chunk, int element_size, const std::string& name) const {
  if (count_elements(chunk.box.shape) == 0) return;
  if (chunk.strides.empty())
    chunk.strides = View::make_dense(nullptr, chunk.box, element_size).strides;
  int64_t end = 0;
  bool is_valid = chunk.strides.size() == chunk.box.shape.size() && chunk.offset >= 0 &&
                  !__builtin_add_overflow(chunk.offset, element_size, &end);
  for (size_t d = 0; is_valid && d < chunk.strides.size(); ++d) {
    if (chunk.box.shape[d] == 1) chunk.strides[d] = 0;
    int64_t distance = 0;
    is_valid = chunk.strides[d] >= 0 &&
               !__builtin_mul_overflow(chunk.strides[d], chunk.box.shape[d] - 1, &distance) &&
               !__builtin_add_overflow(end, distance, &end);
  }
  if (!is_valid || end > blobs_[chunk.blob].size)
    throw_tensor_error(name, "extends beyond its stored bytes");
}

void FileSource::finish(Node tree, int ranks) {
  info_.ranks = ranks;
  info_.files += blobs_.file_count();
  for (FileId file = 0; file < blobs_.file_count(); ++file) {
    info_.stored_bytes += blobs_.file_size(file);
  }
  info_.id = compute_id();

  State state{std::move(tree), {}, {}};
  int64_t bytes = 0;
  for (TensorEntry& entry : tensors_) {
    bytes += entry.info.bytes();
    if ((bytes - kExpansionAllowance) / kMaxExpansion > info_.stored_bytes) {
      throw_error(ErrorCode::kInvalid,
                  "{} has {} bytes, but describes tensors of {} or more. "
                  "The limit is {} GiB and {} times its size.",
                  quote_string(info_.path), info_.stored_bytes, bytes, kExpansionAllowance >> 30,
                  kMaxExpansion);
    }
    state.tensors.push_back({std::move(entry.info), {}});
  }
  annotate(state);
  for (size_t id = 0; id < tensors_.size(); ++id) {
    tensors_[id].info = std::move(state.tensors[id].info);
  }
  tree_ = std::move(state.tree);
}

// Depends only on content, so that all hosts agree: sizes, CRCs, and samples of the first files.
std::string FileSource::compute_id() const {
  constexpr int64_t kSampleBytes = 4096;
  std::string summary = fmt::format("{} {} {}", info_.files, info_.stored_bytes, tensors_.size());
  for (const auto& part : parts_) summary += part->info().id;
  for (BlobId blob = 0; blob < blobs_.count(); ++blob) {
    if (const auto crc = blobs_[blob].crc32) summary += std::to_string(*crc);
  }
  for (FileId id = 0; id < std::min<int64_t>(blobs_.file_count(), 2); ++id) {
    const int64_t last = std::max<int64_t>(blobs_.file_size(id) - kSampleBytes, 0);
    for (const int64_t offset : {int64_t{0}, last / 2, last}) {
      summary += read_bytes(*blobs_.file(id), offset, kSampleBytes);
    }
  }
  return fmt::format("{:016x}", compute_digest(summary).low);
}

bool FileSource::has_checksums() const {
  for (BlobId id = 0; id < blobs_.count(); ++id) {
    if (blobs_[id].crc32 && blobs_[id].size > 0) return true;
  }
  return std::ranges::any_of(parts_, &Source::has_checksums);
}

const TensorInfo& FileSource::tensor(TensorId id) const { return tensors_.at(id).info; }

int64_t FileSource::chunk_count(TensorId id) const {
  const TensorEntry& entry = tensors_.at(id);
  if (entry.part != nullptr) return entry.part->chunk_count(entry.id_in_part);
  return entry.info.bytes() == 0 ? 0 : std::ssize(entry.chunks);
}

void FileSource::locate(TensorId /*id*/, size_t /*index*/, FileChunk& /*chunk*/) {}

const FileChunk& FileSource::get_located_chunk(TensorId id, size_t index, const std::string& name) {
  const std::lock_guard guard(locate_mutex_);
  FileChunk& chunk = tensors_[id].chunks[index];
  if (chunk.blob >= 0) return chunk;
  FileChunk located{chunk.box};
  locate(id, index, located);
  if (located.blob < 0) throw_tensor_error(name, "has no stored bytes");
  check_chunk(located, tensor(id).dtype.size, name);
  // Assigns all fields but `box`, which other threads may be reading.
  chunk.offset = located.offset;
  chunk.strides = std::move(located.strides);
  chunk.swap_width = located.swap_width;
  chunk.sign_flips = located.sign_flips;
  chunk.blob = located.blob;
  return chunk;
}

bool FileSource::is_flat(TensorId id) const {
  const TensorEntry& entry = tensors_.at(id);
  return entry.info.shape.size() == 1 && entry.chunks.size() == 1;
}

void FileSource::read(std::span<const Read> reads, const ReadOptions& options) {
  read(reads, {}, options);
}

void FileSource::read(std::span<const Read> reads, std::span<const RangeRead> range_reads,
                      const ReadOptions& options) {
  ChunkReader reader(blobs_, options);
  BlobNames blobs_to_check;
  std::map<Source*, std::vector<Read>> part_reads;
  for (const Read& read : reads) {
    check_read(read, tensor(read.tensor));
    const auto& [info, chunks, part, id_in_part] = tensors_[read.tensor];
    if (part != nullptr) part_reads[part].emplace_back(read).tensor = id_in_part;
    for (size_t i = 0; i < chunks.size(); ++i) {
      if (!intersect(chunks[i].box, read.into.box)) continue;
      const FileChunk& chunk = get_located_chunk(read.tensor, i, read.name);
      reader.add_chunk(chunk, read);
      const Blob& blob = blobs_[chunk.blob];
      if (blob.crc32 && !(defers_checksums_ && covers_blob(chunk, read.into.element_size, blob))) {
        blobs_to_check.emplace(chunk.blob, &read.name);
      }
    }
  }
  std::deque<Read> flat_reads;  // `reader` points into this and into `range_chunks`.
  std::deque<FileChunk> range_chunks;
  for (const RangeRead& range : range_reads) {
    Read& read = flat_reads.emplace_back(*range.read);
    read.tensor = range.tensor;
    FileChunk& chunk = range_chunks.emplace_back(get_located_chunk(range.tensor, 0, read.name));
    const int64_t stride = chunk.strides[0];
    chunk.box = range.box;
    chunk.offset += range.begin * stride;
    chunk.strides = View::make_dense(nullptr, range.box, 1).strides;
    for (int64_t& box_stride : chunk.strides) box_stride *= stride;
    check_chunk(chunk, read.into.element_size, read.name);
    reader.add_chunk(chunk, read);
    if (blobs_[chunk.blob].crc32) blobs_to_check.emplace(chunk.blob, &read.name);
  }
  reader.read_chunks();

  // Many tensors are ranges of one blob, so concurrent calls would each read its remainder.
  std::unique_lock remainder_lock(remainder_mutex_, std::defer_lock);
  if (!range_reads.empty()) remainder_lock.lock();
  // A CRC covers all of a blob, so the ranges that no read has needed are read once too.
  std::vector<BlockRead> remainder;
  for (const auto& [blob, name] : blobs_to_check) {
    for (const auto& [begin, end] : blobs_.find_unchecked_ranges(blob)) {
      add_check_blocks(blobs_.make_block_read(blob, *name), begin, end, options.shared, remainder);
    }
  }
  read_blocks(std::move(remainder), blobs_, {.on_progress = options.on_progress});
  for (const auto& [blob, name] : blobs_to_check) blobs_.check_crc(blob, *name);

  // In a collective read, every rank must read from every part, and in the same order.
  for (const auto& part : parts_) {
    if (options.peers == nullptr && !part_reads.contains(part.get())) continue;
    part->read(part_reads[part.get()], options);
  }
}

std::vector<Error> FileSource::verify(const ProgressCallback& on_progress) {
  std::vector<Error> errors;
  const std::vector<NamedTensor> tensors = list_tensors(*this);
  BlobNames blob_names;
  for (const NamedTensor& tensor : tensors) {
    const std::vector<FileChunk>& chunks = tensors_[tensor.id].chunks;
    try {
      for (size_t i = 0; i < chunks.size(); ++i) {
        if (count_elements(chunks[i].box.shape) == 0) continue;
        blob_names.emplace(get_located_chunk(tensor.id, i, tensor.name).blob, &tensor.name);
      }
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kDamaged) throw;
      errors.push_back(error);
    }
  }
  std::vector<BlockRead> blocks;
  for (BlobId blob = 0; blob < blobs_.count(); ++blob) {
    const std::string& name = *blob_names.emplace(blob, &blobs_[blob].name).first->second;
    add_check_blocks(blobs_.make_block_read(blob, name), 0, blobs_[blob].size,
                     /*is_shared=*/false, blocks);
  }
  std::mutex mutex;
  std::map<BlobId, Error> blob_errors;
  read_blocks(std::move(blocks), blobs_, {.on_progress = on_progress},
              [&](const BlockRead& block, const Error& error) {
                const std::lock_guard guard(mutex);
                blob_errors.try_emplace(block.blob, error);
              });
  errors.append_range(blob_errors | std::views::values);
  for (const auto& part : parts_) errors.append_range(part->verify(on_progress));
  return errors;
}

}  // namespace ckpt
