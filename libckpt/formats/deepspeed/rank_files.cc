#include "formats/deepspeed/rank_files.h"

#include <algorithm>

#include "base/parallel.h"
#include "base/strings.h"
#include "base/throw_error.h"
#include "formats/deepspeed/deepspeed.h"
#include "formats/torch/torch_source.h"

namespace ckpt {

bool is_deepspeed_file_name(const std::string& name) {
  return (name.contains("mp_rank_") || name.starts_with("layer_")) &&
         (name.ends_with("model_states.pt") || name.ends_with("_optim_states.pt"));
}

namespace deepspeed {
namespace {

constexpr std::string_view kModelFileName = "mp_rank_00_model_states.pt";

std::string make_model_file_name(int rank) {
  return fmt::format("zero_pp_rank_{}_{}", rank, kModelFileName);
}

std::string make_optimizer_file_name(bool is_bf16, int rank) {
  return fmt::format("{}zero_pp_rank_{}_mp_rank_00_optim_states.pt", is_bf16 ? "bf16_" : "", rank);
}

void check_file_names(const PathProbe& directory) {
  for (const std::string& name : directory.names) {
    std::string_view layout;
    if (name == "zero") layout = "the universal checkpoint converter";
    if (name == "offloaded_tensors") layout = "NVMe offloading";
    if (is_deepspeed_file_name(name)) {
      if (!name.contains("mp_rank_00_")) layout = "tensor or pipeline parallelism";
      if (name.starts_with("layer_")) layout = "pipeline parallelism";
      if (name.contains("expert_") || name.starts_with("expp_")) layout = "expert parallelism";
    }
    if (layout.empty()) continue;
    throw_unsupported_layout(directory.path,
                             fmt::format("{} (it has {})", layout, quote_string(name)));
  }
}

// A missing file of model-parallel rank 1 must not make the others read as a complete model.
void check_parallel_dimensions(const RankFile& model) {
  const Node& tree = model.source->tree();
  const Node* dimensions = find_value(tree, "checkpoint_parallel_dimensions");
  // Sequence parallelism counts in mp_world_size, but not in the dimensions of newer releases.
  const Node* size = dimensions == nullptr ? find_value(tree, "mp_world_size") : nullptr;
  const auto is_parallel = [](const Node& value) { return value.number > 1; };
  if ((size != nullptr && is_parallel(*size)) ||
      (dimensions != nullptr && std::ranges::any_of(dimensions->children, is_parallel))) {
    throw_unsupported_layout(model.source->info().path, "tensor or pipeline parallelism");
  }
}

std::unique_ptr<FileSource> open_torch_file(const PathProbe& directory, const std::string& name) {
  const PathProbe probe(directory.storage, directory.path / name);
  if (!probe.file) {
    throw_error(
        ErrorCode::kDamaged,
        "{} is missing. Copy the files of all ranks into this directory, from every host that "
        "saved some.",
        quote_string(probe.path.native()));
  }
  const Format* format = detect_format(probe);
  if (format == nullptr) throw_unknown_file(probe);
  if (format->name != "torch") {
    throw_error(ErrorCode::kInvalid, "{} is not a torch.save file.",
                quote_string(probe.path.native()));
  }
  return torch_format::open_file(probe);
}

RankFile add_rank_file(ComposedSource& source, std::unique_ptr<FileSource> file) {
  const Source* pointer = file.get();
  return {source.add_file_part(std::move(file)), pointer};
}

// Returns the number of ranks over which the optimizer file says that its groups are partitioned.
int get_partition_count(const RankFile& file) {
  const Node& state = file.get("optimizer_state_dict", Kind::kDict);
  const std::string& path = file.source->info().path;
  const Node* value = find_value(state, "partition_count");
  if (value == nullptr) throw_unsupported_layout(path, "an optimizer that is not ZeRO's");
  const std::vector<Node> counts =
      value->kind == Kind::kList ? value->children : std::vector{*value};
  file.require_match(!counts.empty() && counts[0].number > 0 && counts[0].number <= kMaxSavedRanks,
                     "partition_count");
  if (state.find("ds_zero_partition_groups") != nullptr ||
      std::ranges::count(counts, counts[0]) != std::ssize(counts)) {
    throw_unsupported_layout(path, "expert parallelism");
  }
  return static_cast<int>(counts[0].number);
}

}  // namespace

const Node* find_value(const Node& dict, std::string_view key) {
  const Node* value = dict.find(key);
  return value != nullptr && value->kind != Kind::kNone ? value : nullptr;
}

void throw_unsupported_layout(const std::string& path, std::string_view layout) {
  throw_error(
      ErrorCode::kInvalid,
      "{} was saved with {}, a DeepSpeed layout that libckpt does not read. It reads ZeRO 1, 2 "
      "and 3 with data parallelism only. Load this checkpoint with DeepSpeed.",
      quote_string(path), layout);
}

const Node& RankFile::get(const Node& dict, std::string_view key, Kind kind) const {
  const Node* value = dict.find(key);
  if (value == nullptr || value->kind != kind) {
    throw_unsupported_layout(source->info().path, fmt::format("no valid {}", quote_string(key)));
  }
  return *value;
}

void RankFile::require_match(bool condition, std::string_view subject) const {
  if (condition) return;
  throw_error(ErrorCode::kDamaged,
              "{} does not match the other files of the checkpoint in {}. The files may come from "
              "different saves: copy the entire directory again.",
              quote_string(source->info().path), subject);
}

RankFiles open_rank_files(ComposedSource& source, const PathProbe& directory) {
  check_file_names(directory);
  const auto has_file = [&](std::string_view prefix, std::string_view suffix) {
    return std::ranges::any_of(directory.names, [&](const std::string& name) {
      return name.starts_with(prefix) && name.ends_with(suffix);
    });
  };
  const auto open_file = [&](const std::string& name) {
    return add_rank_file(source, open_torch_file(directory, name));
  };
  RankFiles files{{}, {}, has_file("zero_pp_rank_", kModelFileName)};
  const bool is_bf16 = has_file("bf16_zero_pp_rank_", "_optim_states.pt");
  std::vector<std::string> names = {files.is_stage3 ? make_model_file_name(0)
                                                    : std::string(kModelFileName)};
  files.models.push_back(open_file(names[0]));
  const RankFile model = files.models[0];
  check_parallel_dimensions(model);
  if (!files.is_stage3 && find_value(model.source->tree(), "param_shapes") == nullptr) {
    if (has_file("", "_optim_states.pt")) {
      throw_unsupported_layout(directory.path, "a partitioned optimizer but no param_shapes");
    }
    return files;
  }

  names.push_back(make_optimizer_file_name(is_bf16, 0));
  files.optimizers.push_back(open_file(names[1]));
  const int rank_count = get_partition_count(files.optimizers[0]);
  if (const Node* size = find_value(model.source->tree(), "dp_world_size");
      size != nullptr && size->number != rank_count) {
    throw_unsupported_layout(directory.path, fmt::format("{} partitions for {} ranks, as by MiCS",
                                                         rank_count, size->number));
  }
  constexpr size_t kOpenedCount = 2;
  for (int rank = 1; rank < rank_count; ++rank) {
    names.push_back(make_optimizer_file_name(is_bf16, rank));
    if (files.is_stage3) names.push_back(make_model_file_name(rank));
  }
  std::vector<std::unique_ptr<FileSource>> opened(names.size() - kOpenedCount);
  parallel_for(opened.size(), get_cpu_worker_count(), {}, [&](size_t index, size_t /*worker*/) {
    opened[index] = open_torch_file(directory, names[kOpenedCount + index]);
  });
  for (size_t i = 0; i < opened.size(); ++i) {
    const RankFile file = add_rank_file(source, std::move(opened[i]));
    if (names[kOpenedCount + i].ends_with(kModelFileName)) {
      files.models.push_back(file);
    } else {
      file.require_match(get_partition_count(file) == rank_count, "partition_count");
      files.optimizers.push_back(file);
    }
  }
  std::ranges::sort(names);
  for (const std::string& name : directory.names) {
    if (!is_deepspeed_file_name(name) || std::ranges::binary_search(names, name)) continue;
    throw_error(
        ErrorCode::kDamaged,
        "{} does not belong to this checkpoint of {}. If an earlier save with the same tag left "
        "it, remove it.",
        quote_string((directory.path / name).native()), pluralize(rank_count, "rank"));
  }
  return files;
}

}  // namespace deepspeed
}  // namespace ckpt
