#include "planning/index/page.h"

#include <algorithm>
#include <tuple>

#include "base/throw_error.h"
#include "planning/index/tables.h"

namespace ckpt {
namespace {

auto get_sort_key(const Chunk& chunk) { return std::tie(chunk.tensor, chunk.box.offset); }

std::vector<Extent> read_blocks(const fb::Page& stored, const Manifest& manifest) {
  std::vector<uint32_t> indices;
  std::vector<int64_t> sizes;
  for (const flatbuffers::String* name : *stored.parts()) {
    const auto part = std::ranges::lower_bound(manifest.parts, name->str(), {}, &Part::name);
    require_valid(part != manifest.parts.end() && part->name == name->str(), "part reference");
    indices.push_back(part - manifest.parts.begin());
    sizes.push_back(part->size);
  }
  std::vector<Extent> blocks = read_extents(*stored.blocks(), sizes);
  for (Extent& block : blocks) {
    require_valid(block.size > 0 && block.size <= manifest.block_size, "block size");
    block.part = indices[block.part];
  }
  return blocks;
}

void check_chunk(const Chunk& chunk, const Page& page, const Manifest& manifest) {
  const int64_t local_index = chunk.tensor - std::ssize(manifest.tensors);
  require_valid(local_index < std::ssize(page.tensors), "tensor reference");
  const TensorInfo& info =
      local_index < 0 ? manifest.tensors[chunk.tensor] : page.tensors[local_index];
  require_valid(is_within_shape(chunk.box, info.shape), "box");
  if (chunk.codec > Codec::kPlanes) {
    throw_error(ErrorCode::kVersion, "uses codec {}, which this libckpt does not have",
                static_cast<int>(chunk.codec));
  }
  size_t block = chunk.first_block;
  for (int64_t remaining_bytes = count_elements(chunk.box.shape) * info.dtype.size;
       remaining_bytes > 0; ++block) {
    require_valid(block < page.blocks.size(), "block");
    const int64_t size = std::min(remaining_bytes, manifest.block_size);
    const int64_t stored = page.blocks[block].size;
    require_valid(stored == size || (stored < size && chunk.codec != Codec::kNone), "block");
    remaining_bytes -= size;
  }
}

}  // namespace

void Page::sort_chunks() { std::ranges::sort(chunks, {}, get_sort_key); }

const Chunk* Page::find(TensorId tensor, const Box& box) const {
  const auto chunk = std::partition_point(chunks.begin(), chunks.end(), [&](const Chunk& other) {
    return get_sort_key(other) < std::tie(tensor, box.offset);
  });
  return chunk != chunks.end() && chunk->tensor == tensor && chunk->box == box ? &*chunk : nullptr;
}

std::string encode_page(const Page& page, const std::vector<std::string>& parts) {
  Builder builder;
  const auto names = builder.CreateVectorOfStrings(parts);
  const auto chunks = write_tables(builder, page.chunks, [&](const Chunk& chunk) {
    return fb::CreateChunkDirect(builder, chunk.tensor, &chunk.box.offset, &chunk.box.shape,
                                 chunk.first_block, static_cast<uint8_t>(chunk.codec));
  });
  const auto blocks = write_extents(builder, page.blocks);
  const auto tensors = write_tables(builder, page.tensors, [&](const TensorInfo& info) {
    return write_tensor(builder, info, 0);
  });
  const auto values = write_tree(builder, page.values);
  return finish_buffer(builder, fb::CreatePage(builder, names, chunks, blocks, tensors, values));
}

Page decode_page(std::string_view bytes, const Manifest& manifest) {
  const auto& stored = get_verified_root<fb::Page>(bytes);
  Page page;
  page.blocks = read_blocks(stored, manifest);
  for (const fb::Tensor* tensor : *stored.tensors()) page.tensors.push_back(read_tensor(*tensor));
  page.chunks.reserve(stored.chunks()->size());
  for (const fb::Chunk* chunk : *stored.chunks()) {
    page.chunks.push_back({chunk->tensor(),
                           {read_numbers(chunk->offset()), read_numbers(chunk->shape())},
                           chunk->first_block(),
                           static_cast<Codec>(chunk->codec())});
    check_chunk(page.chunks.back(), page, manifest);
  }
  require_valid(std::ranges::is_sorted(page.chunks, {}, get_sort_key), "order of chunks");
  page.values =
      read_tree(*stored.values(), std::ssize(manifest.tensors) + std::ssize(page.tensors));
  for_each_node(Kind::kByRank, page.values,
                [](const Node& node) { require_valid(!node.children.empty(), "per-rank value"); });
  return page;
}

std::string encode_tree(const Node& tree) {
  Builder builder;
  return finish_buffer(builder, write_tree(builder, tree));
}

Node decode_tree(std::string_view bytes) {
  return read_tree(get_verified_root<fb::Tree>(bytes), INT64_MAX);
}

}  // namespace ckpt
