#include "planning/index/manifest.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/throw_error.h"
#include "planning/index/tables.h"
#include "storage/staging.h"

namespace ckpt {
namespace {

// The framing is the same in every version: magic, version, body, and a digest of those three.
constexpr std::string_view kMagic{"libckpt\0", 8};
constexpr size_t kHeaderBytes = kMagic.size() + sizeof(uint64_t);

template <class T>
void append_value(std::string& bytes, const T& value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

template <class T>
T read_value(std::string_view bytes, size_t offset) {
  T value;
  std::memcpy(&value, bytes.data() + offset, sizeof value);
  return value;
}

std::string_view get_verified_body(std::string_view bytes) {
  if (bytes.size() < kHeaderBytes + sizeof(Digest)) {
    throw_error(ErrorCode::kDamaged, "is truncated: it holds {} bytes", bytes.size());
  }
  const size_t end = bytes.size() - sizeof(Digest);
  if (!bytes.starts_with(kMagic) ||
      compute_digest(bytes.substr(0, end)) != read_value<Digest>(bytes, end)) {
    throw_error(ErrorCode::kDamaged, "does not match its digest");
  }
  const auto version = read_value<uint64_t>(bytes, kMagic.size());
  if (version > kFormatVersion) {
    throw_error(ErrorCode::kVersion,
                "has format version {}, and this libckpt reads up to version {}", version,
                kFormatVersion);
  }
  return bytes.substr(kHeaderBytes, end - kHeaderBytes);
}

Run read_run(const fb::Run& stored, int64_t page_count) {
  Run run{{{read_numbers(stored.offset()), read_numbers(stored.shape())}, stored.page()},
          read_numbers(stored.step()),
          stored.page_step(),
          stored.count()};
  const int64_t last_page = run.first.page + (run.count - 1) * run.page_step;
  require_valid(run.count > 0 && run.count <= INT32_MAX && run.first.page < page_count &&
                    last_page >= 0 && last_page < page_count,
                "page reference");
  return run;
}

bool is_run_within_shape(const Run& run, const Dims& shape) {
  if (run.step.size() != shape.size() || !is_within_shape(run.first.box, shape)) return false;
  for (size_t d = 0; d < shape.size(); ++d) {
    const int64_t max_step = shape[d] / std::max<int64_t>(run.count - 1, 1);
    if (run.step[d] > max_step || run.step[d] < -max_step) return false;
  }
  const int64_t elements = count_elements(run.first.box.shape);
  return is_within_shape(run.at(run.count - 1).box, shape) && elements > 0 &&
         run.count <= count_elements(shape) / elements;
}

}  // namespace

std::string encode_manifest(const Manifest& manifest) {
  Builder builder;
  const auto tree = write_tree(builder, manifest.tree);
  const auto tensors = write_tables(builder, manifest.tensors, [&](const TensorInfo& info) {
    return write_tensor(builder, info, manifest.tensor_layouts[&info - manifest.tensors.data()]);
  });
  const auto layouts = write_tables(builder, manifest.layouts, [&](const Layout& layout) {
    return fb::CreateLayout(builder, write_tables(builder, layout, [&](const Run& run) {
                              return fb::CreateRunDirect(builder, &run.first.box.offset,
                                                         &run.first.box.shape, &run.step, run.count,
                                                         run.first.page, run.page_step);
                            }));
  });
  const auto parts = write_tables(builder, manifest.parts, [&](const Part& part) {
    return fb::CreatePartDirect(builder, part.name.c_str(), part.size, part.shared);
  });
  const auto pages = write_extents(builder, manifest.pages);
  const auto value_pages = builder.CreateVector(manifest.value_pages);
  const auto metrics = write_tables(builder, manifest.metrics, [&](const auto& metric) {
    return fb::CreateMetric(builder, builder.CreateString(metric.first), metric.second);
  });
  flatbuffers::Offset<fb::StepInfo> step_info;
  if (const std::optional<StepInfo>& info = manifest.step_info) {
    const auto nan_parameter = builder.CreateString(info->nan_parameter);
    const auto best_metric = builder.CreateString(info->best_metric);
    step_info = fb::CreateStepInfo(builder, nan_parameter, best_metric, info->maximize);
  }

  builder.Finish(fb::CreateManifest(builder, manifest.id, manifest.block_size, tree, tensors,
                                    layouts, parts, pages, value_pages, metrics, step_info));
  std::string bytes(kMagic);
  bytes.reserve(kHeaderBytes + builder.GetSize() + sizeof(Digest));
  append_value(bytes, uint64_t{kFormatVersion});
  bytes.append(reinterpret_cast<const char*>(builder.GetBufferPointer()), builder.GetSize());
  append_value(bytes, compute_digest(bytes));
  return bytes;
}

Manifest decode_manifest(std::string_view bytes) {
  const auto& stored = get_verified_root<fb::Manifest>(get_verified_body(bytes));
  Manifest manifest;
  manifest.id = stored.id();
  manifest.block_size = stored.block_size();
  require_valid(std::has_single_bit(stored.block_size()) && manifest.block_size >= 4096 &&
                    manifest.block_size <= kMaxBlockBytes,
                "block size");

  std::vector<int64_t> part_sizes;
  for (const fb::Part* part : *stored.parts()) {
    require_valid(is_part_name(part->name()->string_view()) && part->size() >= 0, "part");
    manifest.parts.push_back({part->name()->str(), part->size(), part->shared()});
    part_sizes.push_back(part->size());
  }
  require_valid(std::ranges::is_sorted(manifest.parts, {}, &Part::name), "order of parts");
  manifest.pages = read_extents(*stored.pages(), part_sizes);
  manifest.value_pages = read_numbers(stored.value_pages());
  require_valid(!manifest.value_pages.empty() &&
                    std::ranges::max(manifest.value_pages) < manifest.pages.size(),
                "page reference");

  for (const fb::Layout* layout : *stored.layouts()) {
    Layout& runs = manifest.layouts.emplace_back();
    for (const fb::Run* run : *layout->runs()) {
      runs.push_back(read_run(*run, std::ssize(manifest.pages)));
    }
  }
  std::vector<const Dims*> checked_shapes(manifest.layouts.size());
  manifest.tensors.reserve(stored.tensors()->size());
  for (const fb::Tensor* tensor : *stored.tensors()) {
    const Dims& shape = manifest.tensors.emplace_back(read_tensor(*tensor)).shape;
    const uint32_t layout = manifest.tensor_layouts.emplace_back(tensor->layout());
    require_valid(layout < manifest.layouts.size(), "layout reference");
    if (checked_shapes[layout] != nullptr && *checked_shapes[layout] == shape) continue;
    for (const Run& run : manifest.layouts[layout])
      require_valid(is_run_within_shape(run, shape), "box");
    checked_shapes[layout] = &shape;
  }
  manifest.tree = read_tree(*stored.tree(), std::ssize(manifest.tensors));
  if (stored.metrics() != nullptr) {
    for (const fb::Metric* metric : *stored.metrics())
      manifest.metrics[metric->name()->str()] = metric->value();
  }
  if (const fb::StepInfo* info = stored.step_info()) {
    manifest.step_info = {info->nan_parameter()->str(), info->best_metric()->str(),
                          info->maximize()};
  }
  return manifest;
}

std::string make_part_name(uint64_t save_id, int rank) {
  return fmt::format("part-{:016x}-{:05}.libckpt", save_id, rank);
}

std::string make_extra_part_name(std::string_view first, size_t number) {
  return fmt::format("{}-{}.libckpt", first.substr(0, first.rfind('.')), number);
}

bool is_part_name(std::string_view name) { return !get_part_transaction_id(name).empty(); }

}  // namespace ckpt
