#include "formats/native/reuse.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <ranges>
#include <set>

#include "formats/native/manifest_file.h"
#include "formats/native/native_index.h"

namespace ckpt {
namespace {

// The minimum total size of unchanged blocks for which a separate part file is written.
constexpr int64_t kMinUnchangedBytes = 64 << 10;

/// A new block that equals a stored one.
struct BlockMatch {
  const PartPlan::Block* block;
  Extent stored;
};

struct CandidateFile {
  uint32_t part = 0;
  std::vector<BlockMatch> matches{};
  int64_t bytes = 0;
  bool is_intact = true;
};

// Reuse is an optimization, so an error in the previous checkpoint only disables it.
bool try_run(const auto& action) {
  try {
    action();
    return true;
  } catch (const Error&) {
    return false;
  }
}

class BlockReuser {
 public:
  BlockReuser(PartPlan& plan, const Path& previous, WriteTransaction& transaction, Storage& storage,
              const Manifest& manifest)
      : plan_(plan),
        previous_(previous),
        transaction_(transaction),
        manifest_(manifest),
        parts_(storage, previous, manifest) {}

  // Returns false if there is nothing to reuse, or the storage cannot reuse files.
  bool read_index(int rank) {
    const int rank_count = static_cast<int>(manifest_.value_pages.size());
    if (rank >= rank_count || std::ssize(manifest_.pages) != int64_t{kSectionCount} * rank_count)
      return false;
    NativeIndex index(manifest_, parts_);
    for (int section = 0; section < kSectionCount; ++section) {
      const Page& page =
          index.load_page(get_page_index(static_cast<Section>(section), rank, rank_count), "");
      for (const Extent& block : page.blocks) stored_.emplace(block.digest, block);
    }
    return !stored_.empty() &&
           transaction_.can_reuse_file(get_previous_path(stored_.begin()->second.part));
  }

  // Thread-safe. Each stored block is matched once, because readers require distinct extents.
  void match_blocks(BlockEncoder::Blocks blocks, TransferWorker& worker) {
    const std::string name;
    std::map<uint32_t, std::vector<BlockRead>> by_part;
    std::unique_lock lock(mutex_);
    for (const PartPlan::Block& block : blocks) {
      const Digest& digest = plan_.extent(block).digest;
      const auto found = stored_.lower_bound(digest);
      if (found == stored_.end() || found->first != digest) continue;
      const Extent stored = stored_.extract(found).mapped();
      CandidateFile& file =
          candidates_.try_emplace(stored.part, CandidateFile{stored.part}).first->second;
      file.matches.push_back({&block, stored});
      file.bytes += stored.size;
      if (file.is_intact) by_part[stored.part].push_back(make_block_read(stored, name));
    }
    lock.unlock();
    for (const auto& reads : by_part) {
      if (try_run([&] { check_on_disk(reads.second, parts_, worker); })) continue;
      const std::lock_guard guard(mutex_);
      candidates_.at(reads.first).is_intact = false;
    }
  }

  Reuse reuse_files(int rank) {
    const std::string first_name = make_part_name(transaction_.id(), rank);
    Reuse reuse;
    std::set<const PartPlan::Block*> reused_blocks;
    std::vector<BlockMatch> unlinked;
    int64_t unlinked_bytes = 0;
    for (const CandidateFile& file : take_candidates()) {
      const int64_t size = manifest_.parts[file.part].size;
      const size_t number = reuse.linked_sizes.size() + 1;
      // Reuse keeps the entire file stored, so at least half of it must be in use.
      if (2 * file.bytes < size || number == kMaxExtraParts || !file.is_intact ||
          !transaction_.reuse_file(get_previous_path(file.part),
                                   make_extra_part_name(first_name, number))) {
        unlinked.insert(unlinked.end(), file.matches.begin(), file.matches.end());
        unlinked_bytes += file.bytes;
        continue;
      }
      reuse.linked_sizes.push_back(size);
      for (const auto& [block, stored] : file.matches) {
        (plan_.extent(*block) = stored).part = number;
        reused_blocks.insert(block);
      }
    }
    std::set<const PartPlan::Block*> unchanged;
    for (const BlockMatch& match : unlinked) {
      if (unlinked_bytes >= kMinUnchangedBytes) unchanged.insert(match.block);
    }
    for (const PartPlan::Block& block : plan_.blocks) {
      if (reused_blocks.contains(&block)) continue;
      (unchanged.contains(&block) ? reuse.unchanged : reuse.changed).push_back(block);
    }
    return reuse;
  }

 private:
  // Returns the candidates in decreasing order of matching bytes.
  std::vector<CandidateFile> take_candidates() {
    auto files =
        candidates_ | std::views::values | std::views::as_rvalue | std::ranges::to<std::vector>();
    std::ranges::sort(files, std::greater(), &CandidateFile::bytes);
    return files;
  }

  [[nodiscard]] Path get_previous_path(uint32_t part) const {
    return previous_ / manifest_.parts[part].name;
  }

  PartPlan& plan_;
  const Path& previous_;
  WriteTransaction& transaction_;
  const Manifest& manifest_;
  PartFiles parts_;
  std::mutex mutex_;
  std::multimap<Digest, Extent> stored_;
  std::map<uint32_t, CandidateFile> candidates_;
};

}  // namespace

Reuse reuse_blocks(PartPlan& plan, BlockEncoder& encoder, const Path& previous, int rank,
                   WriteTransaction& transaction, Storage& storage) {
  std::optional<Manifest> manifest;
  std::optional<BlockReuser> reuser;
  bool is_reusable = false;
  try_run([&] {
    manifest = read_manifest(storage, previous);
    is_reusable = manifest &&
                  reuser.emplace(plan, previous, transaction, storage, *manifest).read_index(rank);
  });
  if (!is_reusable) return {{}, {}, plan.blocks};
  encoder.compute_digests(plan.blocks, [&](auto blocks, TransferWorker& worker) {
    reuser->match_blocks(blocks, worker);
  });
  return reuser->reuse_files(rank);
}

}  // namespace ckpt
