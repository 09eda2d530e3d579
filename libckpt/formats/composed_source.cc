#include "formats/composed_source.h"

#include <algorithm>
#include <utility>

#include "base/strings.h"
#include "base/throw_error.h"
#include "codec/digest.h"
#include "state/annotate.h"
#include "state/names.h"

namespace ckpt {

ComposedSource::ComposedSource(const Path& path, std::string_view format)
    : info_{path, std::string(format), 1, {}} {}

ComposedSource::PartId ComposedSource::add_part(std::unique_ptr<Source> source,
                                                std::function<void()> check) {
  info_.files += source->info().files;
  info_.stored_bytes += source->info().stored_bytes;
  parts_.push_back({std::move(source), std::move(check)});
  return parts_.size() - 1;
}

ComposedSource::PartId ComposedSource::add_file_part(std::unique_ptr<FileSource> source) {
  FileSource* file_source = source.get();
  const PartId id = add_part(std::move(source));
  parts_[id].file_source = file_source;
  return id;
}

void ComposedSource::count_file(int64_t size) {
  ++info_.files;
  info_.stored_bytes += size;
}

Node ComposedSource::import_node(PartId part, const Node& node) {
  Node copy = node.copy_without_children();
  if (node.kind == Kind::kTensor) {
    const auto [entry, is_new] = parts_[part].imported_ids.try_emplace(node.number);
    if (is_new) entry->second = add_copy(part, node.number);
    copy.number = entry->second;
  } else if (node.kind == Kind::kByRank) {
    Source& source = get_part(part);
    copy.number = 0;
    for (int rank = 0; rank < source.rank_count(node); ++rank) {
      const Node* value = source.rank_value(node, rank, "per-rank values");
      copy.children.push_back(value != nullptr ? import_node(part, *value) : kNoValue);
    }
  } else {
    copy.children.reserve(node.children.size());
    for (const Node& child : node.children) copy.children.push_back(import_node(part, child));
  }
  return copy;
}

TensorId ComposedSource::add_copy(PartId part, TensorId id) {
  tensors_.push_back({get_part(part).tensor(id), part, id});
  return std::ssize(tensors_) - 1;
}

TensorId ComposedSource::add_concatenation(const Dims& shape, std::span<const Range> ranges,
                                           const std::string& name) {
  const auto require = [&](bool condition, std::string_view problem) {
    if (condition) return;
    throw_error(ErrorCode::kDamaged, "{} is corrupt: {} {}. {}", quote_string(info_.path),
                format_entry_name(name), problem, kDownloadHint);
  };
  require(!ranges.empty(), "has no stored elements");
  const DType& dtype = get_part(ranges[0].part).tensor(ranges[0].tensor).dtype;
  ComposedTensor composed{{dtype, shape, {}}};
  require(is_valid_shape(composed.info), "has an invalid shape");
  const int64_t element_count = count_elements(shape);
  int64_t offset = 0;
  for (const Range& range : ranges) {
    const FileSource* part = parts_.at(range.part).file_source;
    require(part != nullptr && part->is_flat(range.tensor), "has a shard that is not a vector");
    const TensorInfo& stored = part->tensor(range.tensor);
    require(stored.dtype == dtype, "has shards of different dtypes");
    require(is_within_shape({{range.begin}, {range.count}}, stored.shape) &&
                range.count <= element_count - offset,
            "has a shard of the wrong size");
    if (range.count == 0) continue;
    composed.segments.push_back({offset, range});
    offset += range.count;
    if (!std::ranges::contains(composed.info.devices, stored.device())) {
      composed.info.devices.push_back(stored.device());
    }
  }
  require(offset == element_count, "has fewer stored elements than its shape");
  if (composed.info.devices.empty()) composed.info.devices = {Device::host()};
  tensors_.push_back(std::move(composed));
  return std::ssize(tensors_) - 1;
}

void ComposedSource::finish(Node tree, int rank_count) {
  std::string part_ids;
  for (const Part& part : parts_) part_ids += part.source->info().id;
  info_.id = fmt::format("{:016x}", compute_digest(part_ids).low);
  info_.ranks = rank_count;

  State state{std::move(tree), {}, {}};
  for (ComposedTensor& composed : tensors_) state.tensors.push_back({std::move(composed.info), {}});
  annotate(state);
  for (size_t id = 0; id < tensors_.size(); ++id) {
    tensors_[id].info = std::move(state.tensors[id].info);
  }
  tree_ = std::move(state.tree);
}

const TensorInfo& ComposedSource::tensor(TensorId id) const { return tensors_.at(id).info; }

int64_t ComposedSource::chunk_count(TensorId id) const {
  const ComposedTensor& composed = tensors_.at(id);
  return composed.id_in_part >= 0 ? get_part(composed.part).chunk_count(composed.id_in_part)
                                  : std::ssize(composed.segments);
}

void ComposedSource::add_segment_reads(
    const Read& read, std::map<PartId, std::vector<FileSource::RangeRead>>& reads) const {
  const ComposedTensor& composed = tensors_[read.tensor];
  const Dims& shape = composed.info.shape;
  const Box& requested_box = read.into.box;
  if (count_elements(requested_box.shape) == 0) return;
  // The row-major indices of the first and the last requested element.
  int64_t first = 0;
  int64_t last = 0;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    first = first * shape[dim] + requested_box.offset[dim];
    last = last * shape[dim] + requested_box.offset[dim] + requested_box.shape[dim] - 1;
  }
  auto segment = std::ranges::upper_bound(composed.segments, first, {}, &Segment::offset) - 1;
  for (; segment != composed.segments.end() && segment->offset <= last; ++segment) {
    const auto& [offset, range] = *segment;
    int64_t begin = range.begin;
    for (Box& box : split_range(Box::from_shape(shape), offset, offset + range.count)) {
      const int64_t box_begin = std::exchange(begin, begin + count_elements(box.shape));
      if (!intersect(box, requested_box)) continue;
      reads[range.part].push_back({&read, std::move(box), range.tensor, box_begin});
    }
  }
}

void ComposedSource::run_check(Part& part) {
  const std::lock_guard guard(check_mutex_);
  if (part.check) part.check();
  part.check = {};
}

void ComposedSource::read(std::span<const Read> reads, const ReadOptions& options) {
  std::map<PartId, std::vector<Read>> tensor_reads;
  std::map<PartId, std::vector<FileSource::RangeRead>> range_reads;
  for (const Read& read : reads) {
    const ComposedTensor& composed = tensors_.at(read.tensor);
    check_read(read, composed.info);
    if (composed.id_in_part < 0) {
      add_segment_reads(read, range_reads);
    } else {
      tensor_reads[composed.part].emplace_back(read).tensor = composed.id_in_part;
    }
  }
  for (const auto& [id, part_reads] : tensor_reads) run_check(parts_[id]);
  for (const auto& [id, part_reads] : range_reads) run_check(parts_[id]);
  for (PartId id = 0; id < parts_.size(); ++id) {
    // In a collective read, every rank must read from every part, and in the same order.
    if (range_reads.contains(id)) {
      parts_[id].file_source->read(tensor_reads[id], range_reads[id], options);
    } else if (tensor_reads.contains(id) || options.peers != nullptr) {
      get_part(id).read(tensor_reads[id], options);
    }
  }
}

std::vector<Error> ComposedSource::verify(const ProgressCallback& on_progress) {
  std::vector<Error> errors;
  for (const Part& part : parts_) errors.append_range(part.source->verify(on_progress));
  return errors;
}

bool ComposedSource::has_checksums() const {
  return std::ranges::any_of(parts_, [](const Part& part) { return part.source->has_checksums(); });
}

void ComposedSource::defer_checksums() {
  for (const Part& part : parts_) part.source->defer_checksums();
}

}  // namespace ckpt
