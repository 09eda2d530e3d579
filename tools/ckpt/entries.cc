#include "entries.h"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_map>

#include "base/strings.h"
#include "formats/hdf5/hdf5_format.h"
#include "formats/nodes.h"
#include "formats/safetensors/safetensors.h"
#include "state/names.h"

namespace ckpt::cli {
namespace {

constexpr size_t kMaxShownBytes = 60;
constexpr size_t kMaxListedEntries = 24;

class EntryCollector {
 public:
  explicit EntryCollector(Source& source) : source_(source) {}

  void visit_node(const Node& node, const std::string& name, bool per_rank) {
    if (node.kind == Kind::kTensor) return add_tensor(node.number, get_entry(name, per_rank));
    if (node.kind == Kind::kByRank) {
      for (int rank = 0; rank < source_.rank_count(node); ++rank) {
        if (const Node* value = source_.rank_value(node, rank, name)) {
          visit_node(*value, name, true);
        }
      }
    } else if (is_pickled(node)) {
      get_entry(name, per_rank).value = &node;
      visit_tensors(node, name, per_rank);
    } else if (!is_plain(node) || is_small_dict(node) || is_small_list_of_dicts(node)) {
      for (const Child& child : list_named_children(node, name)) {
        visit_node(*child.value, child.name, per_rank);
      }
      add_metadata(node, name, per_rank);
    } else if (Entry& value_entry = get_entry(name, per_rank); value_entry.value == nullptr) {
      value_entry.value = &node;
    }
  }

  std::vector<Entry> entries;

 private:
  static bool is_small_dict(const Node& node) {
    return node.kind == Kind::kDict && !node.children.empty() &&
           node.children.size() <= 2 * kMaxListedEntries;
  }

  static bool is_small_list_of_dicts(const Node& node) {
    return node.kind == Kind::kList && !node.children.empty() &&
           node.children.size() <= kMaxListedEntries / 4 &&
           std::ranges::all_of(node.children, is_small_dict);
  }

  // File-level metadata is not an entry of the tree; it is listed as "name@key".
  void add_metadata(const Node& dict, const std::string& name, bool per_rank) {
    const auto add_all = [&](const std::string& owner, const Node& metadata) {
      for (const Child& item : list_named_children(metadata, "")) {
        get_entry(owner + '@' + item.name, per_rank).value = item.value;
      }
    };
    if (const Node* metadata = dict.find(Node::attribute(kMetadataAttribute))) {
      add_all(name, *metadata);
    }
    if (const Node* metadata = dict.find(Node::attribute(kHdf5Attribute))) {
      for (const Child& owner : list_named_children(*metadata, "")) {
        add_all(owner.name == "." ? name : join(name, owner.name), *owner.value);
      }
    }
  }

  void visit_tensors(const Node& node, const std::string& name, bool per_rank) {
    if (node.kind == Kind::kTensor) return visit_node(node, name, per_rank);
    for (const Child& child : list_named_children(node, name)) {
      if (!is_plain(*child.value)) visit_tensors(*child.value, child.name, per_rank);
    }
  }

  Entry& get_entry(const std::string& name, bool per_rank) {
    const auto [iterator, inserted] = indices_.try_emplace(name, entries.size());
    if (inserted) entries.push_back({.name = name, .per_rank = per_rank});
    return entries[iterator->second];
  }

  void add_tensor(TensorId id, Entry& entry) {
    const TensorInfo& info = source_.tensor(id);
    if (entry.tensor == nullptr) entry.tensor = &info;
    entry.ids.push_back(id);
    for (const Device device : info.devices) {
      if (!std::ranges::contains(entry.devices, device)) entry.devices.push_back(device);
    }
    const auto [first, inserted] = first_names_.try_emplace(id, entry.name);
    if (inserted) {
      entry.bytes += info.bytes();
      entry.chunks += source_.chunk_count(id);
    } else if (first->second != entry.name) {
      entry.tied_to = first->second;
    }
  }

  Source& source_;
  std::unordered_map<std::string, size_t> indices_;
  std::unordered_map<TensorId, std::string> first_names_;
};

}  // namespace

std::vector<Entry> list_entries(Source& source) {
  EntryCollector collector(source);
  collector.visit_node(source.tree(), "", false);
  return std::move(collector.entries);
}

std::string format_tensor_type(const TensorInfo& info) {
  return fmt::format("{} {}", escape_string(info.dtype.name), format_shape(info.shape));
}

std::string format_value(const Node& value) {
  const size_t count = value.children.size();
  if (value.kind == Kind::kString) {
    return quote_string(value.text.substr(0, kMaxShownBytes)) +
           (value.text.size() > kMaxShownBytes ? "..." : "");
  }
  if (value.kind == Kind::kFloat) {
    const std::string text = format_key_name(value);
    return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
  }
  if (value.kind == Kind::kBytes) return fmt::format("<{} bytes>", value.text.size());
  if (value.kind == Kind::kDict) return fmt::format("<dict of {}>", count / 2);
  if (is_pickled(value)) {
    return fmt::format("<pickled {}>", escape_string(value.children[0].text));
  }
  if (value.kind != Kind::kList && value.kind != Kind::kRecord) {
    return escape_string(format_key_name(value));
  }

  std::string items;
  for (size_t i = 0; i < count && items.size() <= kMaxShownBytes; ++i) {
    items += (i > 0 ? ", " : "") + format_value(value.children[i]);
  }
  const std::string type = value.text.empty() ? "list" : escape_string(value.text);
  if (items.size() > kMaxShownBytes) return fmt::format("<{} of {}>", type, count);
  if (value.kind == Kind::kRecord) return fmt::format("{}({})", type, items);
  return value.text == "tuple" ? "(" + items + ")" : "[" + items + "]";
}

}  // namespace ckpt::cli
