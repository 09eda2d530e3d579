// Sharded checkpoints with a JSON index, and Hugging Face model directories.
#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "base/strings.h"
#include "base/throw_error.h"
#include "formats/json.h"
#include "formats/safetensors/safetensors.h"
#include "formats/tree_metadata.h"
#include "storage/staging.h"

namespace ckpt {
namespace {

constexpr std::string_view kIndexSuffix = ".index.json";

// The attribute with the module versions, which a shard has if it is a pickled state dict.
const Node kVersionsKey = Node::attribute("_metadata");

// In the order of precedence that the Hugging Face libraries and Keras use.
constexpr std::array<std::string_view, 11> kStandardFileNames = {
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "tf_model.h5",
    "model.weights.h5"};

bool detect_index(const PathProbe& probe) {
  const size_t first = probe.head.find_first_not_of(" \t\r\n\xef\xbb\xbf");
  const auto contains_key = [&](const char* key) { return probe.head.contains(key); };
  return first != std::string::npos && probe.head[first] == '{' &&
         (probe.path.native().ends_with(kIndexSuffix) || contains_key("\"weight_map\"") ||
          contains_key("\"total_size\""));
}

struct Index {
  explicit Index(const PathProbe& probe) {
    const std::string quoted_path = quote_string(probe.path.native());
    if (probe.size > kMaxHeaderBytes) {
      throw_error(ErrorCode::kInvalid, "{} has {} bytes, and the limit for an index is {}.",
                  quoted_path, probe.size, kMaxHeaderBytes);
    }
    const std::string text = read_bytes(*probe.file, 0, probe.size);
    try {
      json = parse_json(text, kMaxHeaderDepth);
    } catch (const Error& error) {
      throw_error(error.code(), "{} {}. {}", quoted_path, error.what(), kDownloadHint);
    }
    const Node* found = json.find("weight_map");
    if (found == nullptr || found->kind != Kind::kDict) {
      throw_error(ErrorCode::kInvalid, "{} has no \"weight_map\", so it is not a shard index.",
                  quoted_path);
    }
    map = found->children;
    for (size_t i = 1; i < map.size(); i += 2) {
      if (!is_safe_relative_path(map[i].text)) {
        throw_error(
            ErrorCode::kInvalid,
            "{} maps {} to {}, which is outside its directory or is not a file name. An index may "
            "refer only to files in its own directory.",
            quoted_path, quote_string(map[i - 1].text), quote_string(map[i].text));
      }
      shards.insert(Path(map[i].text).lexically_normal());
    }
  }

  Node json;
  std::span<const Node> map;  // Alternating tensor names and shard file names.
  std::set<std::string> shards;
};

// Detects the format of a weights file. Rejects an index, which could refer to itself.
const Format& detect_weights_format(const PathProbe& probe) {
  if (!probe.file) {
    throw_error(ErrorCode::kDamaged, "{} is missing. Download or copy the entire directory again.",
                quote_string(probe.path.native()));
  }
  const Format* format = detect_format(probe);
  if (format == nullptr || detect_index(probe)) throw_unknown_file(probe);
  return *format;
}

FlatTensors add_shard(FileSource& source, const PathProbe& probe) {
  const Format& format = detect_weights_format(probe);
  if (format.name == "safetensors") {
    return read_safetensors(source, source.blobs().add_file(probe.path, probe.file));
  }
  std::unique_ptr<Source> shard = format.open(probe);
  FlatTensors flat{shard->tree().unwrap_objects()};
  if (flat.tree.kind != Kind::kDict) {
    throw_error(ErrorCode::kInvalid, "{} is not a valid shard: its root value is not a dict.",
                quote_string(probe.path.native()));
  }
  int64_t count = 0;
  for_each_node(Kind::kTensor, flat.tree,
                [&](Node& leaf) { count = std::max(count, leaf.number + 1); });
  const TensorId first = source.adopt(std::move(shard), count);
  for_each_node(Kind::kTensor, flat.tree, [&](Node& leaf) { leaf.number += first; });
  return flat;
}

std::unique_ptr<Source> open_index(const PathProbe& probe) {
  const Index index(probe);
  const Path directory = probe.path.parent_path();
  auto source = std::make_unique<FileSource>(
      probe, index.shards.empty()
                 ? "safetensors"
                 : detect_weights_format({probe.storage, directory / *index.shards.begin()}).name);
  FlatTensors merged;
  std::map<std::string, std::map<std::string, Node>> values_by_shard;  // By shard and name.
  Node all_versions = Node::dict("OrderedDict");
  std::set<Node> versioned_modules;
  for (const std::string& name : index.shards) {
    FlatTensors shard = add_shard(*source, {probe.storage, directory / name});
    std::vector<Node>& entries = shard.tree.children;
    for (size_t i = 0; i < entries.size(); i += 2) {
      if (entries[i].kind == Kind::kString)
        values_by_shard[name][entries[i].text] = std::move(entries[i + 1]);
    }
    if (const Node* versions = shard.tree.find(kVersionsKey)) {
      for (size_t i = 0; versions->kind == Kind::kDict && i < versions->children.size(); i += 2) {
        if (!versioned_modules.insert(versions->children[i]).second) continue;
        all_versions.add(versions->children[i], versions->children[i + 1]);
      }
    }
    if (merged.metadata.children.empty()) merged.metadata = std::move(shard.metadata);
  }
  std::set<std::string> listed;
  for (size_t i = 0; i < index.map.size(); i += 2) {
    const auto entry =
        values_by_shard[Path(index.map[i + 1].text).lexically_normal()].extract(index.map[i].text);
    if (!entry) {
      throw_error(
          ErrorCode::kDamaged,
          "{} maps {} to {}, which does not contain it. The files may come from different saves: "
          "download or copy the entire directory again.",
          quote_string(probe.path.native()), quote_string(index.map[i].text),
          quote_string(index.map[i + 1].text));
    }
    listed.insert(entry.key());
    merged.tree.add(index.map[i], std::move(entry.mapped()));
  }
  // Like other loaders, include the tensors that a shard contains but the index omits.
  for (auto& [shard, entries] : values_by_shard) {
    for (auto& [name, value] : entries) {
      if (listed.insert(name).second) merged.tree.add(Node::string(name), std::move(value));
    }
  }
  if (!all_versions.children.empty()) {
    merged.tree.text = "OrderedDict";
    merged.tree.add(kVersionsKey, std::move(all_versions));
  }
  const Node* metadata = index.json.find("metadata");
  if (const Node* text = metadata != nullptr ? metadata->find(kTreeMetadataKey) : nullptr) {
    merged.metadata.add(Node::string(kTreeMetadataKey), *text);
  }
  finish_safetensors(*source, std::move(merged));
  return source;
}

bool is_shard(const std::string& name) { return name.contains("-of-0"); }

// Returns the names of the files that could be the model's weights or index.
std::vector<std::string> list_model_files(const PathProbe& directory) {
  for (const std::string_view name : kStandardFileNames) {
    if (directory.contains(name)) return {std::string(name)};
  }
  std::vector<std::string> names;
  for (const std::string_view suffix : {kIndexSuffix, std::string_view(".safetensors")}) {
    std::ranges::copy_if(directory.names, std::back_inserter(names), [&](const std::string& name) {
      return name.ends_with(suffix) && !name.starts_with('.');
    });
    if (!names.empty()) break;
  }
  // An interrupted write leaves shards without an index.
  if (directory.contains(kJournalName)) std::erase_if(names, is_shard);
  return names;
}

PathProbe probe_model(const PathProbe& directory) {
  const std::vector<std::string> names = list_model_files(directory);
  if (std::ranges::all_of(names, is_shard)) {
    throw_error(
        ErrorCode::kDamaged,
        "{} contains the shards {}, but their index is missing. Download or copy the entire "
        "directory again, or pass the path of one shard.",
        quote_string(directory.path.native()), format_names(names));
  }
  if (names.size() > 1) {
    throw_error(ErrorCode::kInvalid, "{} contains several checkpoints: {}. Pass the path of one.",
                quote_string(directory.path.native()), format_names(names));
  }
  return {directory.storage, directory.path / names[0]};
}

std::unique_ptr<Source> open_model_directory(const PathProbe& directory) {
  const PathProbe model = probe_model(directory);
  return detect_index(model) ? open_index(model) : detect_weights_format(model).open(model);
}

std::vector<std::string> list_model_directory_files(const PathProbe& directory) {
  const PathProbe model = probe_model(directory);
  std::vector<std::string> names = {model.path.filename()};
  if (!detect_index(model)) {
    detect_weights_format(model);
    return names;
  }
  // An index could refer to any file in the directory, so only checkpoint files are listed.
  for (const std::string& name : Index(model).shards) {
    const PathProbe shard(directory.storage, directory.path / name);
    if (shard.file && detect_format(shard) != nullptr) names.push_back(name);
  }
  return names;
}

}  // namespace

bool is_standard_model_name(std::string_view name) {
  return std::ranges::contains(kStandardFileNames, name);
}

bool has_standard_model_file(const PathProbe& directory) {
  return std::ranges::any_of(kStandardFileNames,
                             [&](std::string_view name) { return directory.contains(name); });
}

Format index_format() { return {"index", {}, detect_index, open_index}; }

Format model_directory_format() {
  return {"model_directory",
          {},
          [](const PathProbe& probe) { return !list_model_files(probe).empty(); },
          open_model_directory,
          list_model_directory_files};
}

}  // namespace ckpt
