#include "distributed/ring_plan.h"

#include <algorithm>
#include <map>
#include <tuple>

namespace ckpt {
namespace {

constexpr int64_t kMinRingBytes = 64 << 20;

struct RingData {
  std::vector<int64_t> tensors;
  int64_t bytes = 0;
};

}  // namespace

std::vector<std::vector<Ring>> plan_rings(const std::vector<std::vector<BlockSet>>& block_sets,
                                          const std::vector<std::string>& hosts, bool forced) {
  std::map<std::tuple<int64_t, uint64_t, int64_t>, std::vector<int>> ranks_by_block_set;
  for (int rank = 0; rank < std::ssize(block_sets); ++rank) {
    for (const BlockSet& block_set : block_sets[rank])
      ranks_by_block_set[{block_set.tensor, block_set.blocks, block_set.bytes}].push_back(rank);
  }
  std::map<std::vector<int>, RingData> data_by_ranks;
  for (const auto& [block_set, ranks] : ranks_by_block_set) {
    if (ranks.size() == 1) continue;
    RingData& data = data_by_ranks[ranks];
    data.tensors.push_back(std::get<0>(block_set));
    data.bytes += std::get<2>(block_set);
  }
  std::vector<std::vector<Ring>> rings(block_sets.size());
  for (const auto& [ranks, data] : data_by_ranks) {
    const std::string& host = hosts[ranks[0]];
    const bool is_single_host =
        std::ranges::all_of(ranks, [&](int rank) { return hosts[rank] == host; });
    if (!forced && (is_single_host || data.bytes < kMinRingBytes)) continue;
    const int size = static_cast<int>(ranks.size());
    for (int i = 0; i < size; ++i) {
      rings[ranks[i]].push_back(
          {i, size, ranks[(i + size - 1) % size], ranks[(i + 1) % size], !forced, data.tensors});
    }
  }
  return rings;
}

}  // namespace ckpt
