#include "formats/hdf5/mapping.h"

#include <fmt/format.h>

#include <unordered_map>
#include <unordered_set>

#include "formats/rank_buffers.h"
#include "formats/utf8.h"

namespace ckpt::hdf5 {
namespace {

using namespace std::string_view_literals;
using Entries = std::unordered_map<std::string_view, const Node*>;

Entries index_entries(const Node* dict) {
  Entries entries;
  for (size_t i = 0; dict != nullptr && dict->kind == Kind::kDict && i < dict->children.size();
       i += 2) {
    if (dict->children[i].kind == Kind::kString) {
      entries[dict->children[i].text] = &dict->children[i + 1];
    }
  }
  return entries;
}

const Node* find_group_attributes(const Node& dict) {
  const Node* hdf5_attributes = dict.find(Node::attribute(kHdf5Attribute));
  return hdf5_attributes != nullptr ? hdf5_attributes->find(kSelf) : nullptr;
}

// Removes the group's attributes whose names satisfy `drop`, and any containers that become empty.
void erase_attributes(Node& dict, const auto& drop) {
  Node* hdf5_attributes = dict.find(Node::attribute(kHdf5Attribute));
  Node* group_attributes = hdf5_attributes != nullptr ? hdf5_attributes->find(kSelf) : nullptr;
  if (group_attributes == nullptr) return;
  Node remaining = Node::dict();
  for (size_t i = 0; i < group_attributes->children.size(); i += 2) {
    if (!drop(group_attributes->children[i].text))
      remaining.add(group_attributes->children[i], std::move(group_attributes->children[i + 1]));
  }
  *group_attributes = std::move(remaining);
  if (group_attributes->children.empty()) erase_entry(*hdf5_attributes, Node::string(kSelf));
  if (hdf5_attributes->children.empty()) erase_entry(dict, Node::attribute(kHdf5Attribute));
}

class MetadataOverlay {
 public:
  /// Maps each visited entry of the tree metadata to its tensor in the file.
  std::map<int64_t, TensorId> ids;

  bool apply(Node& node, const Node& found) {
    if (node.kind == Kind::kObject) return apply(node.children[0], found);
    if (node.kind == Kind::kTensor) {
      ids[std::exchange(node.number, found.number)] = found.number;
      return found.kind == Kind::kTensor;
    }
    if (found.kind == Kind::kDict) return apply_group(node, found);
    const bool is_compatible = is_plain(node) && is_plain(found);
    if (is_compatible) node = found;
    return is_compatible;
  }

 private:
  bool apply_group(Node& node, const Node& group) {
    Entries links = index_entries(&group);
    const Entries attributes = index_entries(find_group_attributes(group));
    const Entries stored_attributes = index_entries(find_group_attributes(node));
    std::unordered_set<std::string> value_attributes;
    for (const auto& [name, index] : list_link_names(node)) {
      Node& child = node.children[index];
      if (const auto link = links.extract(name)) {
        if (!apply(child, *link.mapped())) return false;
      } else if (!is_plain(child)) {
        return false;
      } else if (attributes.contains(name) && !stored_attributes.contains(name)) {
        child = *attributes.at(name);
        value_attributes.insert(name);
      }
    }
    if (node.kind == Kind::kDict) {
      const Node key = Node::attribute(kHdf5Attribute);
      if (const Node* hdf5_attributes = node.find(key);
          hdf5_attributes != nullptr && is_plain(*hdf5_attributes)) {
        erase_entry(node, key);
      }
      if (const Node* hdf5_attributes = group.find(key)) node.add(key, *hdf5_attributes);
      erase_attributes(node,
                       [&](const std::string& name) { return value_attributes.contains(name); });
    }
    return links.empty();
  }
};

}  // namespace

std::vector<std::pair<std::string, size_t>> list_link_names(const Node& container) {
  std::vector<std::pair<std::string, size_t>> names;
  std::unordered_set<std::string> used_names = {std::string(kSelf)};
  for (auto& [level, index] : list_stored_levels(container)) {
    const Node* key = container.kind == Kind::kDict ? &container.children[index - 1] : nullptr;
    if (key != nullptr && key->kind == Kind::kAttribute && is_plain(container.children[index])) {
      continue;
    }
    if (level.empty()) level = "%members";
    const bool is_string_key = key != nullptr && key->kind == Kind::kString && !key->text.empty();
    std::string name = percent_encode(is_string_key ? key->text : level, "/\0"sv);
    while (!used_names.insert(name).second) name += fmt::format("%#{}", index);
    names.emplace_back(std::move(name), index);
  }
  return names;
}

int apply_tree_metadata(Node& tree, FileSource& source) {
  const Node* group_attributes = find_group_attributes(tree);
  const Node* text =
      group_attributes != nullptr ? group_attributes->find(kTreeMetadataKey) : nullptr;
  if (text == nullptr) return 1;
  TreeMetadata metadata = decode_tree_metadata(text->text, source.info().path);
  erase_attributes(tree, [](const std::string& name) { return name == kTreeMetadataKey; });

  const Node* root = &tree;
  if (metadata.tree.unwrap_objects().kind == Kind::kTensor) {
    root = index_entries(&tree).size() == 1 ? tree.find(kRootTensor) : nullptr;
  }
  MetadataOverlay overlay;
  if (root == nullptr || !overlay.apply(metadata.tree, *root)) return 1;
  for (const auto& [entry, id] : overlay.ids) {
    source.edit_tensor(id).devices = metadata.tensors[entry].devices;
    source.edit_tensor(id).role = metadata.tensors[entry].role;
  }
  tree = std::move(metadata.tree);
  unpack_rank_buffers(source, tree);
  return metadata.ranks;
}

}  // namespace ckpt::hdf5
