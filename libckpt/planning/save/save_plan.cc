#include "planning/save/save_plan.h"

#include <algorithm>
#include <map>
#include <utility>

#include "planning/save/merge.h"

namespace ckpt {
namespace {

// The minimum number of replica bytes per writer, because readers load one index page per writer.
constexpr int64_t kMinShareBytes = 64 << 10;

// Returns the outermost dimension that is large enough for `shard_count` nearly equal shards.
int choose_split_dimension(const Dims& shape, int64_t shard_count) {
  auto dim = std::ranges::find_if(shape, [&](int64_t extent) { return extent >= 8 * shard_count; });
  if (dim == shape.end()) dim = std::ranges::max_element(shape);
  return static_cast<int>(dim - shape.begin());
}

// Concatenates `tensors`, which have the same holders, and assigns each holder an equal byte range.
void split_replicas(const std::vector<const SharedTensor*>& tensors, LayoutTable& layouts,
                    SavePlan& plan) {
  const int64_t holder_count = std::ssize(tensors[0]->holders);
  int64_t total_bytes = 0;
  for (const SharedTensor* tensor : tensors) total_bytes += tensor->info.bytes();
  const int64_t share_bytes = std::max(total_bytes / holder_count + 1, kMinShareBytes);

  int64_t position = 0;
  for (const SharedTensor* tensor : tensors) {
    const Dims& shape = tensor->info.shape;
    const int64_t bytes = tensor->info.bytes();
    const int dim = holder_count > 1 && bytes > share_bytes / 16
                        ? choose_split_dimension(shape, bytes / share_bytes + 1)
                        : -1;
    const int64_t rows = dim < 0 ? 1 : shape[dim];
    const int64_t row_bytes = bytes / rows;
    std::vector<Placement> placements;
    for (int64_t begin = 0, end = 0; bytes > 0 && begin < rows; begin = end) {
      // A row is assigned to the holder in whose byte range it starts.
      end = std::min(rows,
                     begin + (share_bytes - position % share_bytes + row_bytes - 1) / row_bytes);
      const Holder writer = tensor->holders[position / share_bytes];
      const Placement& placement = placements.emplace_back(
          Placement{slice_dimension(Box::from_shape(shape), dim, begin, end),
                    get_page_index(Section::kReplicas, writer.rank,
                                   static_cast<int>(plan.assignments.size()))});
      plan.assignments[writer.rank].replicas.add({writer.tensor, 0, tensor->id},
                                                 dim < 0 ? nullptr : &placement.box);
      position += (end - begin) * row_bytes;
    }
    plan.manifest.tensor_layouts[tensor->id] = layouts.add(placements);
  }
}

}  // namespace

std::vector<int> choose_representative_ranks(std::span<const BeginSaveRequest> requests) {
  std::map<Digest, int> lowest_ranks;
  std::vector<int> representative_ranks;
  for (const BeginSaveRequest& request : requests) {
    representative_ranks.push_back(
        lowest_ranks.try_emplace(request.signature, representative_ranks.size()).first->second);
  }
  return representative_ranks;
}

SavePlan plan_save(const std::vector<RankSummary>& summaries,
                   const std::vector<int>& representative_ranks, const ShardPlan& shards) {
  check_shards_agree(shards, summaries);
  MergedTree merged = merge_trees(summaries, representative_ranks, shards);
  SavePlan plan;
  Manifest& manifest = plan.manifest;
  manifest.tree = std::move(merged.tree);
  const size_t count = shards.tensors.size() + merged.tensors.size();
  manifest.tensor_layouts = shards.tensor_layouts;
  manifest.tensor_layouts.resize(count);
  const int rank_count = static_cast<int>(summaries.size());
  for (int rank = 0; rank < rank_count; ++rank) {
    plan.assignments.push_back({static_cast<int64_t>(count),
                                std::vector(summaries[rank].devices.size(), -1),
                                {},
                                std::move(merged.values[rank])});
    manifest.value_pages.push_back(get_page_index(Section::kPerRank, rank, rank_count));
  }

  std::map<Digest, std::vector<const SharedTensor*>> by_holders;
  std::vector<int32_t> holders;
  for (const SharedTensor& tensor : merged.tensors) {
    holders.clear();
    for (const Holder holder : tensor.holders) {
      holders.push_back(holder.rank);
      plan.assignments[holder.rank].stored_as[holder.tensor] = tensor.id;
    }
    by_holders[compute_digest(holders.data(), holders.size() * sizeof(int32_t))].push_back(&tensor);
  }
  LayoutTable layouts = shards.layouts;
  for (const auto& [holders, tensors] : by_holders) split_replicas(tensors, layouts, plan);
  manifest.layouts = std::move(layouts.layouts);
  manifest.tensors = shards.tensors;
  manifest.tensors.reserve(count);
  for (SharedTensor& tensor : merged.tensors) manifest.tensors.push_back(std::move(tensor.info));
  return plan;
}

void record_write_results(Manifest& manifest, uint64_t save_id,
                          std::span<const WriteResult> results) {
  const int rank_count = static_cast<int>(results.size());
  manifest.id = save_id;
  for (int rank = 0; rank < rank_count; ++rank) {
    const WriteResult& result = results[rank];
    if (result.part_size == 0) continue;
    const std::string name = make_part_name(save_id, rank);
    manifest.parts.push_back({name, result.part_size});
    for (size_t i = 0; i < kMaxExtraParts && result.extra_part_sizes[i] > 0; ++i) {
      manifest.parts.push_back({make_extra_part_name(name, i + 1), result.extra_part_sizes[i],
                                std::cmp_less(i, result.linked_part_count)});
    }
  }
  std::ranges::sort(manifest.parts, {}, &Part::name);
  manifest.pages.resize(kSectionCount * results.size());
  for (int rank = 0; rank < rank_count; ++rank) {
    const auto part =
        std::ranges::lower_bound(manifest.parts, make_part_name(save_id, rank), {}, &Part::name);
    for (int section = 0; results[rank].part_size > 0 && section < kSectionCount; ++section) {
      Extent& page =
          manifest.pages[get_page_index(static_cast<Section>(section), rank, rank_count)];
      page = results[rank].pages[section];
      page.part = part - manifest.parts.begin();
    }
  }
}

}  // namespace ckpt
