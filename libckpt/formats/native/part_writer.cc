#include "formats/native/part_writer.h"

#include <algorithm>

#include "formats/native/block_encoder.h"
#include "formats/native/reuse.h"

namespace ckpt {
namespace {

// Where writes to one file are serialized, a rank uses one file for each of this many bytes.
constexpr int64_t kMinStripeBytes = 16 << 20;
// The maximum number of files that a later save can reuse.
constexpr int64_t kMaxStripeCount = kMaxExtraParts - 1;

size_t choose_stripe_count(const PartPlan& plan, const WritableFile& file) {
  int64_t total_bytes = 0;
  for (const PartPlan::Block& block : plan.blocks) total_bytes += block.size;
  const int64_t count = std::min(total_bytes / kMinStripeBytes, kMaxStripeCount);
  return count > 1 && file.serializes_writes() ? count : 1;
}

}  // namespace

WriteResult write_part(PartPlan plan, WriteTransaction& transaction, int rank,
                       const Path& reuse_from, Storage& storage, const Streams& streams,
                       const ProgressCallback& on_progress, Source* source) {
  if (std::ranges::all_of(plan.pages, &Page::empty)) return {};
  BlockEncoder encoder(plan, streams, on_progress, source);
  WriteResult result;
  std::vector<std::string> names = {make_part_name(transaction.id(), rank)};
  const auto record_extra_file = [&](int64_t size) {
    result.extra_part_sizes.at(names.size() - 1) = size;
    names.push_back(make_extra_part_name(names[0], names.size()));
  };
  const auto create_file = [&](size_t part) {
    const std::string name = part == 0 ? names[0] : make_extra_part_name(names[0], part);
    return PartFile{transaction.create_file(name), static_cast<uint32_t>(part)};
  };

  if (!reuse_from.empty()) {
    Reuse reuse = reuse_blocks(plan, encoder, reuse_from, rank, transaction, storage);
    std::ranges::for_each(reuse.linked_sizes, record_extra_file);
    result.linked_part_count = std::ssize(reuse.linked_sizes);
    if (!reuse.unchanged.empty()) {
      const PartFile unchanged = create_file(names.size());
      record_extra_file(encoder.write_blocks(reuse.unchanged, {&unchanged, 1})[0]);
      unchanged.file->sync_and_close();
    }
    plan.blocks = std::move(reuse.changed);
  }

  std::vector<PartFile> stripes;
  stripes.push_back(create_file(0));
  WritableFile& file = *stripes[0].file;
  const size_t stripe_count = names.size() == 1 ? choose_stripe_count(plan, file) : 1;
  while (stripes.size() < stripe_count) stripes.push_back(create_file(stripes.size()));
  const std::vector<int64_t> sizes = encoder.write_blocks(plan.blocks, stripes);
  for (size_t i = 1; i < stripes.size(); ++i) {
    record_extra_file(sizes[i]);
    stripes[i].file->sync_and_close();
  }

  result.part_size = sizes[0];
  for (int section = 0; section < kSectionCount; ++section) {
    if (plan.pages[section].empty()) continue;
    const std::string page = encode_page(plan.pages[section], names);
    file.write(result.part_size, std::as_bytes(std::span(page)), Access::kCached);
    result.pages[section] = {result.part_size, static_cast<uint32_t>(page.size()), 0,
                             compute_digest(page)};
    result.part_size += std::ssize(page);
  }
  file.sync_and_close();
  return result;
}

}  // namespace ckpt
