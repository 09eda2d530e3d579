// The messages of a save, in protocol order. planning/messages.fbs defines their encoding.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/state/state.h"
#include "ckpt/storage/storage.h"
#include "planning/index/manifest.h"
#include "planning/save/regions.h"

namespace ckpt {

/// Each rank writes up to three index pages, so that a reader of one section never loads the
/// others.
enum class Section { kShards, kReplicas, kPerRank };
inline constexpr int kSectionCount = 3;

inline uint32_t get_page_index(Section section, int rank, int rank_count) {
  return static_cast<uint32_t>(section) * rank_count + rank;
}

struct BeginSaveRequest {
  Digest signature;        ///< FlatTree::signature() of the rank's tree.
  Digest sharding;         ///< The digest of its ShardListing; zero if it has no sharded tensor.
  Digest cached_plan_key;  ///< The key of its cached ShardAssignment for that listing, or zero.
};

struct BeginSaveResponse {
  std::string transaction_token;   ///< For Storage::join_transaction().
  bool is_representative = false;  ///< Whether it represents all ranks with its signature.
  bool list_shards = false;        ///< False if there are no shards, or their plan is cached.
};

/// A rank's sharded tensors, in FlatTree order.
struct ShardListing {
  struct Entry {
    int64_t flat_tree_entry = 0;
    TensorId tensor = 0;
    std::string name;
    TensorInfo info;
  };

  std::vector<Entry> entries;  ///< Sent only by representative ranks.
  Dims numbers;  ///< For each entry: its device, its view count, and the views' boxes.
};

struct ShardAssignment {
  Digest plan_key;
  Regions writes;
  Regions checks;  ///< Regions that another rank also has, whose digests are compared.
};

/// A rank's tree. Its declared per-rank values are omitted from a message.
struct RankTree {
  std::shared_ptr<const Node> tree;
  std::vector<TensorInfo> tensors;
};

/// The digests and devices of a rank's values.
struct RankSummary {
  std::vector<Digest> units;    ///< By FlatTree index.
  std::vector<Device> devices;  ///< By tensor.
  std::vector<Digest> checks;   ///< For ShardAssignment::checks.
  std::optional<RankTree> rank_tree;
};

/// The data that a rank must write besides its shards.
struct WriteAssignment {
  /// A FlatTree entry, or only its keys, to store in the rank's per-rank page.
  struct Value {
    int32_t entry = 0;
    int32_t slot = 0;
    int32_t keys_only = 0;
  };

  int64_t shared_count = 0;        ///< The number of tensors in the manifest.
  std::vector<int32_t> stored_as;  ///< For each unsharded tensor, its ID in the manifest, or -1.
  Regions replicas;
  std::vector<Value> values;
};

/// The maximum number of part files per rank, besides the one with its pages.
inline constexpr size_t kMaxExtraParts = 8;

/// The files and pages that a rank has made durable.
struct WriteResult {
  int64_t part_size = 0;  ///< 0 if it had nothing to write.
  std::array<Extent, kSectionCount> pages{};
  std::array<int64_t, kMaxExtraParts>
      extra_part_sizes{};  ///< The sizes of its extra parts, then zeros.
  int64_t linked_part_count =
      0;  ///< The number of leading extra parts that an earlier checkpoint shares.
};

std::string encode(const BeginSaveRequest& request);
std::string encode(const BeginSaveResponse& response);
std::string encode(const ShardListing& listing);
std::string encode(const ShardAssignment& assignment);
std::string encode(const RankSummary& summary);
std::string encode(const WriteAssignment& assignment);
std::string encode(const WriteResult& result);

/// Defined for each type that encode() takes.
template <class Message>
Message decode(std::string_view bytes);

template <>
BeginSaveRequest decode(std::string_view bytes);
template <>
BeginSaveResponse decode(std::string_view bytes);
template <>
ShardListing decode(std::string_view bytes);
template <>
ShardAssignment decode(std::string_view bytes);
template <>
RankSummary decode(std::string_view bytes);
template <>
WriteAssignment decode(std::string_view bytes);
template <>
WriteResult decode(std::string_view bytes);

}  // namespace ckpt
