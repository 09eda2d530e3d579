#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>
#include <utility>

#include "base/strings.h"
#include "base/throw_error.h"
#include "checkpoint/convert/edited_source.h"
#include "checkpoint/convert/pickled_members.h"
#include "formats/nodes.h"
#include "planning/restore/name_rules.h"
#include "state/names.h"
#include "state/optimizer.h"

namespace ckpt {
namespace {

Node& unwrap_node(Node& node) {
  return node.kind == Kind::kObject ? unwrap_node(node.children[0]) : node;
}

// Removes each entry of `dict` for which `drop` is set at the index of its value.
void erase_entries(Node& dict, const std::vector<bool>& drop) {
  std::vector<Node> kept;
  for (size_t i = 0; i < dict.children.size(); ++i) {
    if (!drop[i | 1]) kept.push_back(std::move(dict.children[i]));
  }
  dict.children = std::move(kept);
}

class NameEditor {
 public:
  NameEditor(NameRules& rules, std::span<const NamedTensor> tensors)
      : options_(rules.options()), rules_(rules) {
    for (const NamedTensor& tensor : tensors) {
      const auto name = rules_.apply_select(tensor.name);
      const auto parameter = rules_.apply_select(tensor.parameter);
      if (name && parameter && !tensor.parameter.empty()) parameters_[*name] = *parameter;
    }
  }

  Node edit_tree(Node tree) {
    Node root = std::move(select(tree, ""));
    rules_.scan_saved_names(root);
    if (!options_.include.empty() || !options_.exclude.empty()) exclude(root, "");
    const bool has_renames = !options_.rename.empty() || !options_.rename_regex.empty();
    if (has_renames) {
      std::vector<MovedEntry> moved;
      extract_renamed(root, "", "", moved);
      insert(root, "", std::move(moved));
    }
    rules_.check_renames_used();
    if (!options_.select.empty() || has_renames) rename_parameters(root);
    return root;
  }

 private:
  struct MovedEntry {
    std::string name;  // Relative to the node that it is inserted into.
    Node value;
  };

  Node& select(Node& node, const std::string& name) {
    if (rules_.apply_select(name)) return node;
    if (node.kind == Kind::kByRank) {
      for (Node& value : node.children) {
        if (value != kNoValue) value = Node(std::move(select(value, name)));
      }
      return node;
    }
    std::vector<std::string> choices;
    for (const Child& child : list_named_children(node, name)) {
      if (child.name.empty() || (options_.select + '/').starts_with(child.name + '/')) {
        return select(node.children[child.index], child.name);
      }
      choices.push_back(child.name);
    }
    throw_error(ErrorCode::kInvalid,
                "cannot select {}: there is no such entry. The choices there are {}.",
                quote_string(options_.select), format_names(choices));
  }

  // Excluding a parameter also excludes its optimizer state. An excluded list item becomes None, so
  // that the other items keep their indices. Returns whether `node` was the optimizer state of an
  // excluded parameter.
  bool exclude(Node& node, const std::string& name) {
    if (node.kind == Kind::kObject || node.kind == Kind::kByRank) {
      for (Node& child : node.children) exclude(child, name);
      return false;
    }
    if (node.kind == Kind::kRecord && is_plain(node)) return false;
    if (is_pickled(node)) {
      exclude_members(node, name);
      return false;
    }
    std::vector<bool> drop(node.children.size());
    bool was_state = false;
    for (const Child& child : list_named_children(node, name)) {
      if (node.kind == Kind::kRecord && is_plain(*child.value)) continue;
      const auto parameter = parameters_.find(child.name);
      const bool is_state = parameter != parameters_.end() && rules_.is_excluded(parameter->second);
      was_state |= is_state;
      drop[child.index] = rules_.is_omitted(child.name) || is_state;
      if (drop[child.index]) mark_used(*child.value, child.name);
      if (drop[child.index] || exclude(node.children[child.index], child.name)) {
        drop[child.index] = true;
        node.children[child.index] = {};
      }
    }
    if (node.kind == Kind::kDict) erase_entries(node, drop);
    return was_state && node.kind == Kind::kDict;
  }

  void exclude_members(Node& object, const std::string& name) {
    const Child holder = list_named_children(object, name).back();
    Node& members = object.children[holder.index];
    std::vector<bool> drop(members.children.size());
    for (const Child& child : list_named_children(members, holder.name)) {
      if (is_plain(*child.value)) continue;
      if (!rules_.is_omitted(child.name)) {
        exclude(members.children[child.index], child.name);
        continue;
      }
      if (object.children[0].text == "torch.Tensor") {
        throw_error(
            ErrorCode::kInvalid,
            "cannot exclude {}: it is a part of the tensor {}. Exclude all of that, or none.",
            quote_string(child.name), format_entry_name(name));
      }
      mark_used(*child.value, child.name);
      drop[child.index] = true;
      if (members.kind != Kind::kDict) members.children[child.index] = {};
    }
    if (members.kind != Kind::kDict || !std::ranges::contains(drop, true)) return;
    object.children[1].text = remove_pickled_members(object, drop, name);
    erase_entries(members, drop);
  }

  // Marks the globs that match below an excluded entry as used, so that they are not reported as
  // typos.
  void mark_used(const Node& node, const std::string& name) {
    if (options_.include.size() + options_.exclude.size() == 1) return;
    for (const Child& child : list_named_children(node, name)) {
      rules_.is_omitted(child.name);
      mark_used(*child.value, child.name);
    }
  }

  // A rule such as "module=" leaves a leading separator, which is removed.
  std::string apply_rename(const std::string& name) {
    std::string result = rules_.apply_renames(name);
    if (result != name && result.find_first_of("./") == 0) result.erase(0, 1);
    return result;
  }

  // Renames keys in place, and moves to `moved` the entries whose new names have a different
  // parent.
  void extract_renamed(Node& outer, const std::string& name, const std::string& new_name,
                       std::vector<MovedEntry>& moved) {
    Node& node = unwrap_node(outer);
    if (is_pickled(node) && (name.empty() || rules_.has_rename_below(name))) {
      throw_error(ErrorCode::kInvalid,
                  "cannot rename within {}: it is a pickled {}, whose member names are part of its "
                  "pickle. Rename during the restore instead, or save its state dict.",
                  format_entry_name(name), escape_string(node.children[0].text));
    }
    if (node.kind == Kind::kRecord) return;
    if (node.kind == Kind::kByRank) {
      for (Node& value : node.children) extract_renamed(value, name, new_name, moved);
      return;
    }
    std::vector<bool> drop(node.children.size());
    std::set<std::string> names;
    for (const Child& child : list_named_children(node, name)) {
      const std::string to = apply_rename(child.name);
      Node& value = node.children[child.index];
      const bool was_empty = unwrap_node(value).children.empty();
      extract_renamed(value, child.name, to, moved);
      const std::string level = to.substr(to.rfind('/') + 1);
      const bool same_level = level == child.name.substr(child.name.rfind('/') + 1);
      const bool has_same_parent = !to.empty() && join(new_name, level) == to;
      if (node.kind != Kind::kDict) {
        if (has_same_parent && same_level) continue;
        throw_error(ErrorCode::kInvalid, "cannot rename {}: it is an item of a list.",
                    quote_string(child.name));
      }
      if (!was_empty && unwrap_node(value).kind == Kind::kDict &&
          list_named_children(unwrap_node(value), "").empty()) {
        drop[child.index] = true;
      } else if (!has_same_parent) {
        drop[child.index] = true;
        moved.push_back({to, std::move(value)});
      } else {
        if (!names.insert(level).second) throw_name_conflict(to);
        if (!same_level) node.children[child.index - 1] = make_key(level);
      }
    }
    if (node.kind == Kind::kDict) erase_entries(node, drop);
    Node* modules = node.find(Node::attribute("_metadata"));
    if (modules != nullptr && modules->kind == Kind::kDict) {
      rename_modules(*modules, name, new_name);
    }
  }

  // Renames the keys of a state dict's `_metadata`, which holds each submodule's version.
  void rename_modules(Node& modules, const std::string& name, const std::string& new_name) {
    std::vector<bool> drop(modules.children.size());
    std::map<Node, size_t> value_indices;
    for (size_t i = 0; i < modules.children.size(); i += 2) {
      Node& key = modules.children[i];
      const std::string to =
          apply_rename(join(name, format_key_name(Node::string(key.text + '.'))));
      const std::string level = to.substr(to.rfind('/') + 1);
      if (!key.text.empty() && join(new_name, level) == to) {
        key = make_key(level.substr(0, level.size() - (level.ends_with('.') ? 1 : 0)));
      }
      // A wrapper is listed before the wrapped module, whose entry replaces it.
      const auto [iterator, is_new] = value_indices.try_emplace(key, i + 1);
      if (!is_new) drop[std::exchange(iterator->second, i + 1)] = true;
    }
    erase_entries(modules, drop);
  }

  void insert(Node& outer, const std::string& name, std::vector<MovedEntry> moved) {
    if (moved.empty()) return;
    Node& node = unwrap_node(outer);
    const auto exact_match = std::ranges::find(moved, "", &MovedEntry::name);
    if (exact_match != moved.end()) {
      if (node.kind != Kind::kDict || !node.children.empty()) {
        return merge(node, name, *exact_match, moved);
      }
      outer = std::move(exact_match->value);
      moved.erase(exact_match);
      return insert(outer, name, std::move(moved));
    }
    if (node.kind != Kind::kDict) throw_name_conflict(name);
    std::unordered_map<std::string, size_t> positions;
    for (const Child& child : list_named_children(node, "")) positions[child.name] = child.index;
    std::map<size_t, std::pair<std::string, std::vector<MovedEntry>>> children;
    for (MovedEntry& entry : moved) {
      const std::string level = entry.name.substr(0, entry.name.find('/'));
      const auto [iterator, is_new] = positions.try_emplace(level, node.children.size() + 1);
      if (is_new) node.add(make_key(level), Node::dict());
      children[iterator->second].first = level;
      children[iterator->second].second.push_back(
          {entry.name.erase(0, level.size() + 1), std::move(entry.value)});
    }
    for (auto& [index, group] : children) {
      insert(node.children[index], join(name, group.first), std::move(group.second));
    }
  }

  // Merges the entries of a dict that is renamed to the name of an existing dict.
  void merge(Node& node, const std::string& name, MovedEntry& exact_match,
             std::vector<MovedEntry>& moved) {
    Node incoming = std::move(unwrap_node(exact_match.value));
    if (incoming.kind != Kind::kDict) throw_name_conflict(name);
    moved.erase(moved.begin() + (&exact_match - moved.data()));
    for (const Child& child : list_named_children(incoming, "")) {
      moved.push_back({child.name, std::move(incoming.children[child.index])});
    }
    insert(node, name, std::move(moved));
  }

  // Optimizers record the full names of their parameters.
  void rename_parameters(Node& node) {
    for (Node& child : node.children) rename_parameters(child);
    Node* records = node.find(Node::attribute(optimizer_key::kParameters));
    for (size_t i = 1; records != nullptr && i < records->children.size(); i += 2) {
      std::vector<Node>& record = records->children[i].children;
      if (record.empty() || record[0].kind != Kind::kString) continue;
      if (const auto name = rules_.apply_select(record[0].text))
        record[0].text = apply_rename(*name);
    }
  }

  static Node make_key(const std::string& level) { return Node::string(to_dotted_name(level)); }

  [[noreturn]] static void throw_name_conflict(const std::string& name) {
    throw_error(ErrorCode::kInvalid,
                "after renaming, two entries would be named {}. Give one another name, or {}.",
                format_entry_name(name), get_exclude_hint());
  }

  const MatchOptions& options_;
  NameRules& rules_;
  std::unordered_map<std::string, std::string> parameters_;  // By optimizer state name.
};

void drop_repeated_tensors(Node& node, std::set<TensorId>& seen_ids) {
  if (node.kind == Kind::kRecord || node.kind == Kind::kByRank) return;
  std::vector<bool> drop(node.children.size());
  for (const Child& child : list_named_children(node, "")) {
    if (child.value->kind == Kind::kTensor) {
      drop[child.index] = !seen_ids.insert(child.value->number).second;
    } else {
      drop_repeated_tensors(node.children[child.index], seen_ids);
    }
  }
  if (node.kind == Kind::kDict) erase_entries(node, drop);
}

}  // namespace

void drop_tied_names(Node& tree) {
  std::set<TensorId> seen_ids;
  drop_repeated_tensors(tree, seen_ids);
}

Node edit_names(Node tree, NameRules& rules, std::span<const NamedTensor> tensors) {
  return NameEditor(rules, tensors).edit_tree(std::move(tree));
}

}  // namespace ckpt
