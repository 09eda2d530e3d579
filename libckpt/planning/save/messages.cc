#include "planning/save/messages.h"

#include <messages_generated.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "planning/index/tables.h"
#include "planning/save/flat_tree.h"

namespace ckpt {
namespace {

Digest read_digest(const fb::Digest* digest) { return {digest->low(), digest->high()}; }

flatbuffers::Offset<fb::Regions> write_regions(Builder& builder, const Regions& regions) {
  const auto items = write_structs<fb::Region>(builder, std::span(regions.items));
  return fb::CreateRegions(builder, items, builder.CreateVector(regions.boxes));
}

Regions read_regions(const fb::Regions* regions) {
  return {read_structs<Regions::Item>(regions->items()), read_numbers(regions->boxes())};
}

template <class Item, size_t Size>
std::array<Item, Size> to_fixed_array(const std::vector<Item>& items) {
  require_valid(items.size() == Size, "array size");
  std::array<Item, Size> array{};
  std::ranges::copy(items, array.begin());
  return array;
}

// Returns the subtree at `index`, with None as the state of each PerRank and RNG object.
Node strip_per_rank_values(const FlatTree& flat_tree, size_t index) {
  const Node& node = *flat_tree[index].node;
  if (flat_tree[index].is_unit)
    return node.kind == Kind::kObject ? Node::object(node.text, {}) : node;
  Node copy = node.copy_without_children();
  copy.children.reserve(node.children.size());
  for (const size_t child : flat_tree.children(index)) {
    if (node.kind == Kind::kDict) copy.children.push_back(node.children[copy.children.size()]);
    copy.children.push_back(strip_per_rank_values(flat_tree, child));
  }
  return copy;
}

flatbuffers::Offset<fb::RankTree> write_rank_tree(Builder& builder, const RankTree& rank_tree) {
  const auto tree = write_tree(builder, strip_per_rank_values(FlatTree(*rank_tree.tree), 0));
  const auto tensors = write_tables(builder, rank_tree.tensors, [&](const TensorInfo& info) {
    return write_tensor(builder, info, 0);
  });
  return fb::CreateRankTree(builder, tree, tensors);
}

RankTree read_rank_tree(const fb::RankTree& table) {
  RankTree result{std::make_shared<Node>(read_tree(*table.tree(), table.tensors()->size())), {}};
  result.tensors.reserve(table.tensors()->size());
  for (const fb::Tensor* tensor : *table.tensors()) result.tensors.push_back(read_tensor(*tensor));
  return result;
}

}  // namespace

std::string encode(const BeginSaveRequest& request) {
  Builder builder;
  const auto signature = std::bit_cast<fb::Digest>(request.signature);
  const auto sharding = std::bit_cast<fb::Digest>(request.sharding);
  const auto plan_key = std::bit_cast<fb::Digest>(request.cached_plan_key);
  return finish_buffer(builder,
                       fb::CreateBeginSaveRequest(builder, &signature, &sharding, &plan_key));
}

template <>
BeginSaveRequest decode(std::string_view bytes) {
  const auto& table = get_verified_root<fb::BeginSaveRequest>(bytes);
  return {read_digest(table.signature()), read_digest(table.sharding()),
          read_digest(table.cached_plan_key())};
}

std::string encode(const BeginSaveResponse& response) {
  Builder builder;
  const auto token = builder.CreateString(response.transaction_token);
  return finish_buffer(builder,
                       fb::CreateBeginSaveResponse(builder, token, response.is_representative,
                                                   response.list_shards));
}

template <>
BeginSaveResponse decode(std::string_view bytes) {
  const auto& table = get_verified_root<fb::BeginSaveResponse>(bytes);
  return {table.transaction_token()->str(), table.is_representative(), table.list_shards()};
}

std::string encode(const ShardListing& listing) {
  Builder builder;
  const auto entries =
      write_tables(builder, listing.entries, [&](const ShardListing::Entry& entry) {
        const auto name = builder.CreateString(entry.name);
        const auto info = write_tensor(builder, entry.info, 0);
        return fb::CreateShardEntry(builder, entry.flat_tree_entry, entry.tensor, name, info);
      });
  const auto numbers = builder.CreateVector(listing.numbers);
  return finish_buffer(builder, fb::CreateShardListing(builder, entries, numbers));
}

template <>
ShardListing decode(std::string_view bytes) {
  const auto& table = get_verified_root<fb::ShardListing>(bytes);
  ShardListing listing{{}, read_numbers(table.numbers())};
  listing.entries.reserve(table.entries()->size());
  for (const fb::ShardEntry* entry : *table.entries()) {
    listing.entries.push_back({entry->flat_tree_entry(), entry->tensor(), entry->name()->str(),
                               read_tensor(*entry->info())});
  }
  return listing;
}

std::string encode(const ShardAssignment& assignment) {
  Builder builder;
  const auto plan_key = std::bit_cast<fb::Digest>(assignment.plan_key);
  const auto writes = write_regions(builder, assignment.writes);
  const auto checks = write_regions(builder, assignment.checks);
  return finish_buffer(builder, fb::CreateShardAssignment(builder, &plan_key, writes, checks));
}

template <>
ShardAssignment decode(std::string_view bytes) {
  const auto& table = get_verified_root<fb::ShardAssignment>(bytes);
  return {read_digest(table.plan_key()), read_regions(table.writes()),
          read_regions(table.checks())};
}

std::string encode(const RankSummary& summary) {
  Builder builder;
  const auto units = write_structs<fb::Digest>(builder, std::span(summary.units));
  const auto devices = write_structs<fb::Device>(builder, std::span(summary.devices));
  const auto checks = write_structs<fb::Digest>(builder, std::span(summary.checks));
  const auto rank_tree = summary.rank_tree ? write_rank_tree(builder, *summary.rank_tree) : 0;
  return finish_buffer(builder, fb::CreateRankSummary(builder, units, devices, checks, rank_tree));
}

template <>
RankSummary decode(std::string_view bytes) {
  const auto& table = get_verified_root<fb::RankSummary>(bytes);
  RankSummary summary{read_structs<Digest>(table.units()), read_structs<Device>(table.devices()),
                      read_structs<Digest>(table.checks()), std::nullopt};
  if (table.rank_tree() != nullptr) summary.rank_tree = read_rank_tree(*table.rank_tree());
  return summary;
}

std::string encode(const WriteAssignment& assignment) {
  Builder builder;
  const auto stored_as = builder.CreateVector(assignment.stored_as);
  const auto replicas = write_regions(builder, assignment.replicas);
  const auto values = write_structs<fb::ValueAssignment>(builder, std::span(assignment.values));
  return finish_buffer(builder, fb::CreateWriteAssignment(builder, assignment.shared_count,
                                                          stored_as, replicas, values));
}

template <>
WriteAssignment decode(std::string_view bytes) {
  const auto& table = get_verified_root<fb::WriteAssignment>(bytes);
  return {table.shared_count(), read_numbers(table.stored_as()), read_regions(table.replicas()),
          read_structs<WriteAssignment::Value>(table.values())};
}

std::string encode(const WriteResult& result) {
  Builder builder;
  const auto pages = write_structs<fb::Extent, Extent>(builder, result.pages);
  const auto sizes =
      builder.CreateVector(result.extra_part_sizes.data(), result.extra_part_sizes.size());
  return finish_buffer(builder, fb::CreateWriteResult(builder, result.part_size, pages, sizes,
                                                      result.linked_part_count));
}

template <>
WriteResult decode(std::string_view bytes) {
  const auto& table = get_verified_root<fb::WriteResult>(bytes);
  return {table.part_size(),
          to_fixed_array<Extent, kSectionCount>(read_structs<Extent>(table.pages())),
          to_fixed_array<int64_t, kMaxExtraParts>(read_numbers(table.extra_part_sizes())),
          table.linked_part_count()};
}

}  // namespace ckpt
