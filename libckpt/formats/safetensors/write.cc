#include <algorithm>
#include <unordered_set>
#include <utility>

#include "base/strings.h"
#include "base/throw_error.h"
#include "formats/file_plan.h"
#include "formats/json.h"
#include "formats/limits.h"
#include "formats/nodes.h"
#include "formats/safetensors/safetensors.h"
#include "formats/tree_metadata.h"
#include "formats/utf8.h"
#include "state/names.h"

namespace ckpt {
namespace {

struct Shard {
  int writer = 0;
  std::vector<size_t> entries{};  // Consecutive indices into TreeMetadata::tensors.
};

class SafetensorsPlanner {
 public:
  explicit SafetensorsPlanner(Source& source)
      : source_(source), metadata_builder_(source), entries_(metadata_builder_.metadata().tensors) {
    Node& tree = metadata_builder_.metadata().tree;
    extract_file_metadata(tree);
    name_tensors(tree, "");
    if (!is_flat(tree)) tree_json_ = encode_tree_metadata(metadata_builder_.metadata());
    if (std::ssize(tree_json_) > kMaxHeaderBytes) throw_header_limit();
  }

  [[nodiscard]] SafetensorsLayout plan_files(const WriteTransaction& output,
                                             const FormatOptions& options, int writer_count) const {
    const std::vector<Shard> shards =
        partition_shards(options.max_shard_bytes > 0 ? options.max_shard_bytes : INT64_MAX,
                         output.is_directory() ? writer_count : 1);
    SafetensorsLayout layout;
    if (!output.is_directory() || (shards.size() == 1 && !options.requires_index)) {
      Node full_metadata = metadata_;
      if (!tree_json_.empty()) {
        full_metadata.add(Node::string(kTreeMetadataKey), Node::string(tree_json_));
      }
      layout.files.push_back(
          plan_file(output.is_directory() ? kSafetensorsFileName : "", shards[0], full_metadata));
      return layout;
    }
    const std::vector<std::string> names = make_unique_shard_names(output, shards.size());
    layout.index = serialize_index(shards, names);
    for (size_t i = 0; i < shards.size(); ++i) {
      layout.files.push_back(plan_file(names[i], shards[i], metadata_));
    }
    return layout;
  }

 private:
  [[nodiscard]] const TensorInfo& info(size_t entry) const {
    return source_.tensor(metadata_builder_.ids[entry]);
  }

  void extract_file_metadata(Node& tree) {
    if (const Node* file_metadata = tree.find(Node::attribute(kMetadataAttribute))) {
      const auto is_text = [](const Node& n) { return n.kind == Kind::kString && is_utf8(n.text); };
      if (file_metadata->kind == Kind::kDict && file_metadata->find(kTreeMetadataKey) == nullptr &&
          std::ranges::all_of(file_metadata->children, is_text)) {
        metadata_ = *file_metadata;
        erase_entry(tree, Node::attribute(kMetadataAttribute));
      }
    }
    // Transformers requires this entry to identify the framework.
    if (metadata_.find("format") == nullptr) {
      metadata_.add(Node::string("format"), Node::string("pt"));
    }
  }

  // Top-level keys are stored unescaped, because model loaders look tensors up by them.
  void name_tensors(Node& node, const std::string& name) {
    if (node.kind == Kind::kTensor) return add_tensor(node, name.empty() ? "tensor" : name);
    if (node.kind == Kind::kObject) return name_tensors(node.children[0], name);
    if (is_plain(node)) return;
    for (const auto& [level, index] : list_stored_levels(node)) {
      const Node* key = node.kind == Kind::kDict ? &node.children[index - 1] : nullptr;
      const bool is_top_level_key = name.empty() && key != nullptr && key->kind == Kind::kString;
      Node& child = node.children[index];
      if (is_top_level_key && child.kind == Kind::kTensor) {
        add_tensor(child, key->text);
      } else {
        name_tensors(child, level.empty() ? name : join(name, level));
      }
    }
  }

  void add_tensor(Node& node, const std::string& base_name) {
    std::string name = percent_encode(base_name, {});
    while (!used_names_.insert(name).second) name += fmt::format("%#{}", entries_.size());
    const TensorInfo& tensor = source_.tensor(node.number);
    const auto types = get_safetensors_types();
    const auto type = std::ranges::find(types, tensor.dtype.name, &SafetensorsType::dtype);
    if (type == types.end() || (type->code == kPackedCode && tensor.shape.empty())) {
      throw_error(ErrorCode::kInvalid,
                  "safetensors cannot store {}, which is {} {}. Choose another format, or {}.",
                  format_entry_name(base_name), escape_string(tensor.dtype.name),
                  format_shape(tensor.shape), get_exclude_hint());
    }
    check_dimension_count(tensor, base_name);
    codes_.push_back(type->code);
    metadata_builder_.add(node, std::move(name));
  }

  // Whether the tensor names alone reproduce `tree`, so that no tree metadata is needed.
  [[nodiscard]] bool is_flat(const Node& tree) const {
    Node flat = Node::dict();
    for (const TreeMetadata::Entry& entry : entries_) {
      if (entry.tied_to >= 0 || entry.role != Role::kPlain ||
          entry.devices != std::vector{Device::host()}) {
        return false;
      }
      flat.add(Node::string(entry.name), Node::tensor(std::ssize(flat.children) / 2));
    }
    return flat == tree && source_.info().ranks == 1;
  }

  // Partitions the tensors, in order, among the writers and into shards of at most `limit` bytes. A
  // larger tensor gets its own shard.
  [[nodiscard]] std::vector<Shard> partition_shards(int64_t limit, int writer_count) const {
    int64_t remaining_bytes = 0;  // Of the current writer and all later ones.
    for (size_t entry = 0; entry < entries_.size(); ++entry) remaining_bytes += info(entry).bytes();
    std::vector<Shard> shards(1);
    int writer = 0;
    int64_t writer_bytes = 0;
    int64_t shard_bytes = 0;
    for (size_t entry = 0; entry < entries_.size(); ++entry) {
      const int64_t bytes = info(entry).bytes();
      // The last writer's share is all that remains, so it is never exceeded.
      const bool exceeds_share =
          writer_bytes > 0 && writer_bytes + bytes / 2 > remaining_bytes / (writer_count - writer);
      if (exceeds_share) {
        ++writer;
        remaining_bytes -= std::exchange(writer_bytes, 0);
      }
      if (exceeds_share || (shard_bytes > 0 && bytes > limit - shard_bytes)) {
        shards.push_back({writer});
        shard_bytes = 0;
      }
      shards.back().entries.push_back(entry);
      shard_bytes += bytes;
      writer_bytes += bytes;
    }
    return shards;
  }

  // Returns `count` unused shard names. The old checkpoint's shards must remain until the index is
  // replaced.
  static std::vector<std::string> make_unique_shard_names(const WriteTransaction& output,
                                                          size_t count) {
    for (int attempt = 0;; ++attempt) {
      std::vector<std::string> names;
      for (size_t i = 1; i <= count; ++i) {
        names.push_back(fmt::format("model-{:05}-of-{:05}{}.safetensors", i, count,
                                    attempt == 0 ? "" : fmt::format(".{}", attempt)));
      }
      if (std::ranges::none_of(names, [&](auto& name) { return output.is_name_in_use(name); })) {
        return names;
      }
    }
  }

  [[nodiscard]] std::string serialize_index(const std::vector<Shard>& shards,
                                            const std::vector<std::string>& names) const {
    Node map = Node::dict();
    int64_t total = 0;
    for (size_t i = 0; i < shards.size(); ++i) {
      for (const size_t entry : shards[i].entries) {
        map.add(Node::string(entries_[entry].name), Node::string(names[i]));
        total += info(entry).bytes();
      }
    }
    Node metadata = Node::dict();
    metadata.add(Node::string("total_size"), Node::integer(total));
    if (!tree_json_.empty()) {
      metadata.add(Node::string(kTreeMetadataKey), Node::string(tree_json_));
    }
    Node index = Node::dict();
    index.add(Node::string("metadata"), std::move(metadata))
        .add(Node::string("weight_map"), std::move(map));
    check_json_limits(index, kMaxHeaderDepth, "the safetensors index");
    std::string text = serialize_json(index, /*multiline_depth=*/2) + "\n";
    if (std::ssize(text) > kMaxHeaderBytes) throw_header_limit();
    return text;
  }

  [[nodiscard]] SafetensorsLayout::File plan_file(std::string_view name, const Shard& shard,
                                                  const Node& metadata) const {
    // Sorting by descending element size aligns every tensor without padding, which the format
    // forbids.
    std::vector<size_t> order = shard.entries;
    std::ranges::stable_sort(order, std::greater(), [&](size_t e) { return info(e).dtype.size; });
    Dims starts(order.size());
    int64_t end = 0;
    for (const size_t entry : order) {
      starts[entry - shard.entries[0]] = end;
      end += info(entry).bytes();
    }
    Node header = Node::dict();
    header.add(Node::string("__metadata__"), metadata);
    for (const size_t entry : shard.entries) {
      Dims shape = info(entry).shape;
      if (codes_[entry] == kPackedCode) shape.back() *= 2;
      const int64_t start = starts[entry - shard.entries[0]];
      Node fields = Node::dict();
      fields.add(Node::string("dtype"), Node::string(codes_[entry]))
          .add(Node::string("shape"), make_shape_node(shape))
          .add(Node::string("data_offsets"),
               make_shape_node(Dims{start, start + info(entry).bytes()}));
      header.add(Node::string(entries_[entry].name), std::move(fields));
    }
    check_json_limits(header, kMaxHeaderDepth, "the safetensors header");
    std::string text = serialize_json(header);
    text.append(-text.size() % 8, ' ');
    if (std::ssize(text) > kMaxHeaderBytes) throw_header_limit();

    const uint64_t length = text.size();
    text.insert(0, reinterpret_cast<const char*>(&length), sizeof(length));
    SafetensorsLayout::File file{std::string(name), std::move(text), end, {}, shard.writer};
    for (const size_t entry : order) {
      file.tensors.emplace_back(metadata_builder_.ids[entry], entries_[entry].name);
    }
    return file;
  }

  [[noreturn]] static void throw_header_limit() {
    throw_error(
        ErrorCode::kInvalid,
        "safetensors cannot store these names and non-tensor values: they exceed the header limit "
        "of {} bytes. Choose another format, or find the largest entry and {}.",
        kMaxHeaderBytes, get_exclude_hint());
  }

  Source& source_;
  TreeMetadataBuilder metadata_builder_;
  const std::vector<TreeMetadata::Entry>& entries_;
  std::vector<std::string_view> codes_;
  std::unordered_set<std::string> used_names_ = {"__metadata__"};
  Node metadata_ = Node::dict();
  std::string tree_json_;
};

}  // namespace

SafetensorsLayout plan_safetensors(Source& source, const WriteTransaction& output,
                                   const FormatOptions& options, int writer_count) {
  return SafetensorsPlanner(source).plan_files(output, options, writer_count);
}

void write_safetensors(Source& source, WriteTransaction& output, const FormatOptions& options) {
  const SafetensorsLayout layout = plan_safetensors(source, output, options, /*writer_count=*/1);
  for (const SafetensorsLayout::File& file : layout.files) {
    FilePlan plan;
    plan.add_bytes(file.header);
    for (const auto& [id, name] : file.tensors) plan.add_tensor(source, id, name);
    plan.write(*(layout.index.empty() ? output.create_index_file(file.name)
                                      : output.create_file(file.name)),
               source, options.on_progress);
  }
  if (layout.index.empty()) return;
  write_and_close(*output.create_index_file(std::string(kSafetensorsIndexName)), layout.index);
}

}  // namespace ckpt
