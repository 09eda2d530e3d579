#include "formats/native/native_index.h"

#include <algorithm>

#include "base/throw_error.h"
#include "formats/native/manifest_file.h"
#include "state/names.h"

namespace ckpt {
namespace {

static_assert(kMaxBlockBytes <= kMaxBlockReadBytes);

[[noreturn]] void throw_incomplete_index(const std::string& name) {
  throw_error(ErrorCode::kDamaged,
              "cannot read {}: the index does not cover all of its elements. {}",
              format_entry_name(name), kCorruptionHint);
}

// Returns the index of the first or last element of `region` in the row-major order of `chunk`.
int64_t get_corner_index(const Box& chunk, const Box& region, bool is_last) {
  int64_t index = 0;
  for (size_t d = 0; d < chunk.shape.size(); ++d) {
    index = index * chunk.shape[d] + region.offset[d] - chunk.offset[d] +
            (is_last ? region.shape[d] - 1 : 0);
  }
  return index;
}

// Returns the number of elements [begin, end) of `chunk` that lie in `region`.
int64_t count_overlap(const Box& chunk, int64_t begin, int64_t end, const Box& region) {
  if (region == chunk) return end - begin;
  int64_t count = 0;
  for (const Box& box : split_range(chunk, begin, end)) {
    if (const std::optional<Box> overlap = intersect(box, region))
      count += count_elements(overlap->shape);
  }
  return count;
}

}  // namespace

const NativeIndex::PerRankTensor* NativeIndex::find_per_rank_tensor(TensorId id) const {
  if (id < std::ssize(manifest_.tensors)) return nullptr;
  const std::lock_guard guard(mutex_);
  return &per_rank_tensors_.at(id - manifest_.tensors.size());
}

const TensorInfo& NativeIndex::get_tensor(TensorId id) const {
  const PerRankTensor* tensor = find_per_rank_tensor(id);
  return tensor != nullptr ? *tensor->info : manifest_.tensors.at(id);
}

int64_t NativeIndex::count_chunks(TensorId id) const {
  if (find_per_rank_tensor(id) != nullptr) return get_tensor(id).bytes() > 0 ? 1 : 0;
  return count_placements(manifest_.layout(id));
}

Page NativeIndex::read_page(const Extent& extent, const std::string& name) {
  if (extent.size == 0) return {};
  const BlockRead block = make_block_read(extent, name);
  const std::string bytes = parts_.read_block(block);
  try {
    return decode_page(bytes, manifest_);
  } catch (const Error& error) {
    throw_decoding_error(parts_.format_error_prefix(block), error);
  }
}

const Page& NativeIndex::load_page(uint32_t index, const std::string& name) {
  const std::lock_guard guard(mutex_);
  if (const auto cached = pages_.find(index); cached != pages_.end()) return cached->second;
  Page& page = pages_.emplace(index, read_page(manifest_.pages[index], name)).first->second;
  const TensorId manifest_tensor_count = std::ssize(manifest_.tensors);
  const TensorId id_shift = std::ssize(per_rank_tensors_);
  for (size_t i = 0; i < page.tensors.size(); ++i) {
    per_rank_tensors_.push_back(
        {&page.tensors[i], index, manifest_tensor_count + static_cast<TensorId>(i)});
  }
  for_each_node(Kind::kTensor, page.values, [&](Node& leaf) {
    if (leaf.number >= manifest_tensor_count) leaf.number += id_shift;
  });
  return page;
}

const Node* NativeIndex::find_rank_value(int64_t slot, int rank, const std::string& name) {
  const std::vector<Node>& entries = load_page(manifest_.value_pages[rank], name).values.children;
  size_t low = 0;
  for (size_t high = entries.size() / 2; low < high;) {
    const size_t middle = (low + high) / 2;
    entries[2 * middle].number < slot ? low = middle + 1 : high = middle;
  }
  const bool found = 2 * low + 1 < entries.size() && entries[2 * low].number == slot;
  return found ? &entries[2 * low + 1] : nullptr;
}

void NativeIndex::find_blocks(TensorId id, const Box& box, const std::string& name,
                              const View* destination, std::vector<BlockRead>& blocks) {
  if (count_elements(box.shape) == 0) return;
  const PerRankTensor* per_rank_tensor = find_per_rank_tensor(id);
  const TensorInfo& info = get_tensor(id);
  const int element_size = info.dtype.size;
  const int64_t block_element_count = manifest_.block_size / element_size;
  const auto get_chunk = [&](const Box& stored, const Page& page) -> const Chunk& {
    const Chunk* chunk =
        page.find(per_rank_tensor != nullptr ? per_rank_tensor->id_in_page : id, stored);
    if (chunk == nullptr) throw_incomplete_index(name);
    return *chunk;
  };
  const auto add_blocks = [&](const Chunk& chunk, const Page& page, const Box& requested_box) {
    const int64_t last =
        get_corner_index(chunk.box, requested_box, /*is_last=*/true) / block_element_count;
    for (int64_t block = get_corner_index(chunk.box, requested_box, false) / block_element_count;
         block <= last; ++block) {
      const int64_t end =
          std::min((block + 1) * block_element_count, count_elements(chunk.box.shape));
      const int64_t used_count =
          count_overlap(chunk.box, block * block_element_count, end, requested_box);
      if (used_count == 0) continue;
      const int64_t count = end - block * block_element_count;
      BlockRead& read =
          blocks.emplace_back(make_block_read(page.blocks[chunk.first_block + block], name));
      read.destination = destination;
      read.tensor = id;
      read.box = &chunk.box;
      read.begin = block * manifest_.block_size;
      if (read.stored_size < count * element_size) read.decompressed_size = count * element_size;
      read.is_shared = used_count < count;
    }
  };
  if (per_rank_tensor != nullptr) {
    const Page& page = load_page(per_rank_tensor->page, name);
    return add_blocks(get_chunk(Box::from_shape(info.shape), page), page, box);
  }
  const Layout& layout = manifest_.layout(id);
  // The common case: the tensor is one chunk, and all of it is requested.
  if (layout.size() == 1 && layout[0].count == 1 && layout[0].first.box == box) {
    const Page& page = load_page(layout[0].first.page, name);
    return add_blocks(get_chunk(box, page), page, box);
  }
  std::vector<Box> covered_boxes;
  for (const Placement& placement : find_intersecting(layout, box)) {
    const Page& page = load_page(placement.page, name);
    const Chunk& chunk = get_chunk(placement.box, page);
    add_blocks(chunk, page, covered_boxes.emplace_back(intersect(chunk.box, box).value()));
  }
  if (!is_exact_cover(covered_boxes, box)) throw_incomplete_index(name);
}

}  // namespace ckpt
