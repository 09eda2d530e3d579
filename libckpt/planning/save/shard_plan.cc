#include "planning/save/shard_plan.h"

#include <algorithm>
#include <unordered_map>

#include "base/strings.h"
#include "base/throw_error.h"
#include "planning/save/sharding.h"
#include "state/names.h"

namespace ckpt {
namespace {

// One tensor name, and its (representative rank, entry index) in each listing that has it.
struct NamedEntry {
  const ShardListing::Entry* first;
  std::vector<std::pair<int, size_t>> locations;
};

// One view of one rank.
struct Shard {
  int32_t rank;
  int32_t tensor;
  int32_t view;
  const int64_t* box;
};

std::string format_tensor_type(const TensorInfo& info) {
  return fmt::format("{} {}", info.dtype.name, format_shape(info.shape));
}

class ShardPlanner {
 public:
  ShardPlanner(const std::vector<ShardListing>& listings,
               const std::vector<int>& representative_ranks,
               std::vector<ShardAssignment>& assignments)
      : listings_(listings),
        assignments_(assignments),
        entry_offsets_(listings.size()),
        assigned_bytes_(listings.size()) {
    for (int rank = 0; rank < std::ssize(listings); ++rank) {
      ranks_by_representative_[representative_ranks[rank]].push_back(rank);
      const std::vector<ShardListing::Entry>& entries =
          listings[representative_ranks[rank]].entries;
      size_t offset = 0;
      for (const ShardListing::Entry& entry : entries) {
        entry_offsets_[rank].push_back(offset);
        offset += 2 + 2 * entry.info.shape.size() * listings[rank].numbers.at(offset + 1);
      }
      assignments_[rank].writes.items.reserve(entries.size());
    }
  }

  ShardPlan plan_tensors() {
    std::map<Dims, TensorId> by_holders;  // Names with the same holders are tied.
    for (const NamedEntry& named_entry : collect_names()) {
      Dims holders;
      for (const auto& [representative, index] : named_entry.locations) {
        holders.insert(holders.end(),
                       {representative, listings_[representative].entries[index].tensor});
      }
      const auto [existing, inserted] = by_holders.try_emplace(holders, plan_.tensors.size());
      if (inserted) add_tensor(named_entry);
      for (const auto& [representative, index] : named_entry.locations) {
        plan_.ids[{representative, listings_[representative].entries[index].flat_tree_entry}] =
            existing->second;
      }
    }
    return std::move(plan_);
  }

 private:
  [[nodiscard]] std::vector<NamedEntry> collect_names() const {
    std::vector<NamedEntry> names;
    std::unordered_map<std::string_view, size_t> positions;
    for (const auto& [representative, ranks] : ranks_by_representative_) {
      const std::vector<ShardListing::Entry>& entries = listings_[representative].entries;
      for (size_t i = 0; i < entries.size(); ++i) {
        const auto [existing, inserted] = positions.try_emplace(entries[i].name, names.size());
        NamedEntry& named_entry =
            inserted ? names.emplace_back(NamedEntry{&entries[i], {}}) : names[existing->second];
        named_entry.locations.emplace_back(representative, i);
        const TensorInfo& first = named_entry.first->info;
        if (entries[i].info.dtype == first.dtype && entries[i].info.shape == first.shape) continue;
        throw_error(
            ErrorCode::kInvalid,
            "cannot save {}: it is a shard of {} on rank {}, but of {} on rank {}. Declare the "
            "same dtype and global shape on all ranks, or give different tensors different names.",
            format_entry_name(entries[i].name), format_tensor_type(first),
            named_entry.locations[0].first, format_tensor_type(entries[i].info), representative);
      }
    }
    return names;
  }

  void add_tensor(const NamedEntry& named_entry) {
    TensorInfo& info = plan_.tensors.emplace_back(named_entry.first->info);
    plan_.names.push_back(named_entry.first->name);
    const size_t numbers = 2 * info.shape.size();
    std::vector<Shard> shards;
    Dims key = info.shape;  // Equal for tensors with the same sharding, which is the common case.
    key.push_back(-1);
    for (const auto& [representative, index] : named_entry.locations) {
      const auto tensor = static_cast<int32_t>(listings_[representative].entries[index].tensor);
      for (const int rank : ranks_by_representative_.at(representative)) {
        const int64_t* entry = &listings_[rank].numbers[entry_offsets_[rank][index]];
        const Device device{static_cast<int>(entry[0])};
        if (!std::ranges::contains(info.devices, device)) info.devices.push_back(device);
        for (int32_t view = 0; view < entry[1]; ++view) {
          shards.push_back({rank, tensor, view, entry + 2 + view * numbers});
          key.push_back(rank);
          key.insert(key.end(), shards.back().box, shards.back().box + numbers);
        }
      }
    }
    const Digest sharding_key = compute_digest(key.data(), key.size() * sizeof(int64_t));
    assign_writers(shards, sharding_key, get_sharding(shards, sharding_key));
  }

  const Sharding& get_sharding(const std::vector<Shard>& shards, const Digest& sharding_key) {
    if (const auto existing = shardings_.find(sharding_key); existing != shardings_.end())
      return existing->second;
    constexpr size_t kMaxCachedShardings = 64;
    if (shardings_.size() == kMaxCachedShardings) shardings_.clear();
    const Dims& shape = plan_.tensors.back().shape;
    std::vector<Box> boxes;
    boxes.reserve(shards.size());
    for (const Shard& shard : shards) boxes.push_back(Regions::read_box(shard.box, shape.size()));
    const Sharding& sharding = shardings_[sharding_key] = find_sharding(boxes, shape);
    if (sharding.is_complete) return sharding;
    int64_t covered = 0;
    for (const Sharding::Region& region : sharding.regions)
      covered += count_elements(region.box.shape);
    throw_error(
        ErrorCode::kInvalid,
        "cannot save {}: its shards leave a gap. They hold {} of the {} elements of its shape {}. "
        "Check each rank's offset, and that every rank with a shard takes part in the save.",
        format_entry_name(plan_.names.back()), covered, count_elements(shape), format_shape(shape));
  }

  ShardPlan::Check add_check(const Shard& shard, const Box* box) {
    Regions& checks = assignments_[shard.rank].checks;
    checks.add({shard.tensor, shard.view}, box);
    return {shard.rank, static_cast<int32_t>(checks.items.size() - 1)};
  }

  void assign_writers(const std::vector<Shard>& shards, const Digest& sharding_key,
                      const Sharding& sharding) {
    const auto id = static_cast<int32_t>(plan_.tensors.size() - 1);
    // If shards are replicated, the replica with the fewest assigned bytes writes this tensor.
    size_t replica_index = 0;
    if (!sharding.regions.empty()) {
      const std::vector<size_t>& copies = sharding.regions[0].shards;
      const auto get_assigned_bytes = [&](size_t shard) {
        return assigned_bytes_[shards[shard].rank];
      };
      replica_index = std::ranges::min_element(copies, {}, get_assigned_bytes) - copies.begin();
    }
    const auto [layout, is_new] = layouts_.try_emplace({sharding_key, replica_index});
    std::vector<Placement> placements;
    for (const auto& [box, is_full_shard, copies] : sharding.regions) {
      const Box* part = is_full_shard ? nullptr : &box;
      const Shard& writer = shards[copies[replica_index % copies.size()]];
      assignments_[writer.rank].writes.add({writer.tensor, writer.view, id}, part);
      assigned_bytes_[writer.rank] += count_elements(box.shape) * plan_.tensors.back().dtype.size;
      const uint32_t page =
          get_page_index(Section::kShards, writer.rank, static_cast<int>(assignments_.size()));
      if (is_new) placements.push_back({box, page});
      if (copies.size() == 1) continue;
      const ShardPlan::Check first = add_check(shards[copies[0]], part);
      for (size_t i = 1; i < copies.size(); ++i) {
        plan_.comparisons.push_back({first, add_check(shards[copies[i]], part), id});
      }
    }
    for (const auto& [box, first, second] : sharding.overlaps) {
      plan_.comparisons.push_back(
          {add_check(shards[first], &box), add_check(shards[second], &box), id});
    }
    if (is_new) layout->second = plan_.layouts.add(placements);
    plan_.tensor_layouts.push_back(layout->second);
  }

  const std::vector<ShardListing>& listings_;
  std::vector<ShardAssignment>& assignments_;
  std::map<int, std::vector<int>> ranks_by_representative_;  // The ranks that have each signature.
  std::vector<std::vector<uint32_t>> entry_offsets_;         // By rank and entry, into `numbers`.
  std::vector<int64_t> assigned_bytes_;                      // By rank.
  std::map<Digest, Sharding> shardings_;
  std::map<std::pair<Digest, size_t>, uint32_t> layouts_;
  ShardPlan plan_;
};

}  // namespace

ShardPlan plan_shards(const Digest& key, const std::vector<ShardListing>& listings,
                      const std::vector<int>& representative_ranks,
                      std::vector<ShardAssignment>& assignments) {
  assignments.assign(listings.size(), {key, {}, {}});
  ShardPlan plan = ShardPlanner(listings, representative_ranks, assignments).plan_tensors();
  plan.key = key;
  return plan;
}

void check_shards_agree(const ShardPlan& plan, const std::vector<RankSummary>& summaries) {
  const auto get_digest = [&](ShardPlan::Check check) {
    return summaries[check.rank].checks.at(check.index);
  };
  for (const auto& [first, second, tensor] : plan.comparisons) {
    if (get_digest(first) == get_digest(second)) continue;
    throw_error(
        ErrorCode::kInvalid,
        "cannot save {}: the shards of ranks {} and {} overlap, and disagree where they do. "
        "If they are replicas, as under HSDP, they have diverged: broadcast one of them before "
        "the save. Otherwise check their offsets.",
        format_entry_name(plan.names[tensor]), first.rank, second.rank);
  }
}

}  // namespace ckpt
