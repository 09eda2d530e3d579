#include "checkpoint/convert/uncast_tensors.h"

#include <algorithm>
#include <string>

#include "state/optimizer.h"

namespace ckpt {
namespace {

// A flattened optimizer has keys such as "optim.state.weight.exp_avg" beside
// "optim.param_groups.0.lr". Returns their prefixes: "optim.state." and "optim.param_groups.".
std::set<std::string> find_flat_optimizer_prefixes(const Node& dict) {
  std::set<std::string> prefixes;
  for (size_t i = 0; i < dict.children.size(); i += 2) {
    const std::string& key = dict.children[i].text;
    const size_t begin = key.find(optimizer_key::kGroups);
    const size_t end = begin + optimizer_key::kGroups.size();
    if (begin == std::string::npos || end == key.size()) continue;
    prefixes.insert(key.substr(0, end + 1));
    prefixes.insert(key.substr(0, begin).append(optimizer_key::kState) + key[end]);
  }
  return prefixes;
}

bool has_any_prefix(const std::string& key, const std::set<std::string>& prefixes) {
  const auto next = prefixes.upper_bound(key);
  return next != prefixes.begin() && key.starts_with(*std::prev(next));
}

// Whether nothing below `node` is cast.
bool keeps_dtypes(const Node& node) {
  const bool is_scheduler = node.find("last_epoch") != nullptr && node.find("base_lrs") != nullptr;
  return node.kind == Kind::kRecord || node.is_object(tag::kOptimizer) || is_scheduler;
}

void collect_uncast_tensors(const Source& source, const Node& node, bool keeps_all,
                            std::set<TensorId>& ids) {
  if (node.kind == Kind::kTensor && (keeps_all || node.text == "numpy" ||
                                     source.tensor(node.number).role == Role::kOptimizerState)) {
    ids.insert(node.number);
  }
  keeps_all = keeps_all || keeps_dtypes(node);
  if (node.kind != Kind::kDict) {
    for (const Node& child : node.children) collect_uncast_tensors(source, child, keeps_all, ids);
    return;
  }
  const bool is_optimizer = is_optimizer_dict(node);
  const std::set<std::string> prefixes = find_flat_optimizer_prefixes(node);
  for (size_t i = 0; i < node.children.size(); i += 2) {
    const Node& key = node.children[i];
    const bool is_optimizer_entry = key.text == optimizer_key::kGroups ||
                                    (is_optimizer && key.text == optimizer_key::kState) ||
                                    has_any_prefix(key.text, prefixes);
    collect_uncast_tensors(source, node.children[i + 1],
                           keeps_all || is_optimizer_entry || is_host_counter(key, nullptr), ids);
  }
}

}  // namespace

std::set<TensorId> find_uncast_tensors(const Source& source, const Node& tree) {
  std::set<TensorId> ids;
  collect_uncast_tensors(source, tree, /*keeps_all=*/false, ids);
  return ids;
}

}  // namespace ckpt
