#include "formats/native/verify.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <ranges>
#include <set>
#include <tuple>

namespace ckpt {
namespace {

/// Collects corruption errors, at most one for each part and name. Thread-safe.
class CorruptionList {
 public:
  void add(int64_t part, const std::string& name, const Error& error) {
    const std::lock_guard guard(mutex_);
    errors_.try_emplace({part, name}, error);
  }

  /// Runs `step`. If that throws kDamaged, records the error and returns false.
  bool try_run(const std::string& name, const auto& step) {
    try {
      step();
      return true;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kDamaged) throw;
      add(0, name, error);
      return false;
    }
  }

  [[nodiscard]] std::vector<Error> to_vector() const {
    return errors_ | std::views::values | std::ranges::to<std::vector>();
  }

 private:
  std::mutex mutex_;
  std::map<std::pair<int64_t, std::string>, Error> errors_;
};

// Returns the ranges that no block or page covers, as blocks with the digest of zeros.
std::vector<BlockRead> find_padding(const Manifest& manifest,
                                    const std::vector<BlockRead>& blocks) {
  static const std::string kName = "padding";
  std::vector<Extent> extents = manifest.pages;
  std::erase_if(extents, [](const Extent& page) { return page.size == 0; });
  for (const BlockRead& block : blocks) {
    extents.push_back({block.offset, static_cast<uint32_t>(block.stored_size),
                       static_cast<uint32_t>(block.file)});
  }
  for (uint32_t part = 0; part < manifest.parts.size(); ++part) {
    extents.push_back({manifest.parts[part].size, 0, part});
  }
  std::ranges::sort(extents, {},
                    [](const Extent& extent) { return std::tie(extent.part, extent.offset); });

  const std::string zeros(kDirectAlignment, '\0');
  std::vector<BlockRead> padding;
  std::vector<int64_t> ends(manifest.parts.size());
  for (const Extent& next : extents) {
    int64_t& end = ends[next.part];
    for (; end < next.offset && !manifest.parts[next.part].shared;
         end += padding.back().stored_size) {
      const auto size = static_cast<uint32_t>(std::min(next.offset - end, kDirectAlignment));
      padding.push_back(
          make_block_read({end, size, next.part, compute_digest(zeros.data(), size)}, kName));
    }
    end = std::max(end, next.offset + next.size);
  }
  return padding;
}

}  // namespace

std::vector<Error> verify_native(Source& source, const Manifest& manifest, NativeIndex& index,
                                 PartFiles& parts, const ProgressCallback& on_progress) {
  CorruptionList errors;
  bool is_index_valid = true;
  const std::vector<NamedTensor> tensors =
      list_tensors(source, [&](const std::string& name, const Error& error) {
        errors.add(0, name, error);
        is_index_valid = false;
      });
  std::vector<BlockRead> blocks;
  std::set<TensorId> visited_ids;
  for (const NamedTensor& tensor : tensors) {
    if (!visited_ids.insert(tensor.id).second) continue;
    is_index_valid &= errors.try_run(tensor.name, [&] {
      index.find_blocks(tensor.id, Box::from_shape(index.get_tensor(tensor.id).shape), tensor.name,
                        nullptr, blocks);
    });
  }
  for (uint32_t page = 0; is_index_valid && page < manifest.pages.size(); ++page) {
    is_index_valid = errors.try_run("index", [&] { index.load_page(page, "index"); });
  }
  if (is_index_valid) {
    blocks.append_range(find_padding(manifest, blocks));
  }
  read_blocks(std::move(blocks), parts, {.on_progress = on_progress},
              [&](const BlockRead& block, const Error& error) {
                errors.add(block.file, *block.name, error);
              });
  return errors.to_vector();
}

}  // namespace ckpt
