#include "formats/torch/member_names.h"

#include <fmt/ranges.h>

#include <utility>

namespace ckpt::torch_format {
namespace {

constexpr size_t kMaxComponentBytes = 256;

std::string format_name_component(const Value& key, size_t position) {
  if (key.kind == ValueKind::kString && !key.text.empty() &&
      key.text.size() <= kMaxComponentBytes) {
    return key.text;
  }
  return std::to_string(key.kind == ValueKind::kInt ? key.number : static_cast<int64_t>(position));
}

// Returns names for the components of a sparse or quantized tensor, which are pickled by position.
std::vector<std::pair<const Value*, const char*>> list_tensor_components(const Value& value) {
  const Values& arguments = get_arguments(value);
  if (value.callee() == "torch._utils._rebuild_sparse_tensor" && arguments.size() == 2) {
    const Values& parts = arguments[1]->items;
    if (parts.size() < 3) return {};
    if (parts[2]->callee() == "torch.Size") return {{parts[0], "indices"}, {parts[1], "values"}};
    return {{parts[0], "compressed_indices"}, {parts[1], "plain_indices"}, {parts[2], "values"}};
  }
  if (value.callee() == "torch._utils._rebuild_qtensor" && arguments.size() > 4) {
    const Values& parts = arguments[4]->items;
    if (parts.size() < 3) return {{arguments[0], "storage"}};
    return {{arguments[0], "storage"}, {parts[1], "scales"}, {parts[2], "zero_points"}};
  }
  return {};
}

}  // namespace

MemberNames::MemberNames(const Value& root, AllocationLimit& allocation_limit)
    : allocation_limit_(allocation_limit) {
  current_queue_.push_back(&path_nodes_.emplace_back(PathNode{&root, nullptr, {}, false}));
  for (; !current_queue_.empty(); current_queue_ = std::exchange(next_queue_, {})) {
    for (size_t i = 0; i < current_queue_.size(); ++i) {
      const PathNode& node = *current_queue_[i];
      std::vector<const PathNode*>& paths = paths_[node.value];
      const bool is_new = paths.empty();
      const auto is_listed = [](const PathNode* s) {
        return s->parent && s->parent->lists_tensors;
      };
      if (!is_new && is_listed(&node) && !is_listed(paths[0])) paths.clear();
      if (paths.empty() || is_listed(&node)) paths.push_back(&node);
      if (is_new) visit(node);
    }
  }
}

void MemberNames::visit(const PathNode& node) {
  const Value& value = *node.value;
  if (value.kind == ValueKind::kDict) return visit_entries(node, value.items);
  const Values& items = value.call ? value.call->appended : value.items;
  for (size_t i = 0; i < items.size(); ++i) enqueue(node, items[i], std::to_string(i));
  if (!value.call) return;
  for (const auto& [part, name] : list_tensor_components(value)) enqueue(node, part, name);
  const pickle::Call& call = *value.call;
  visit_entries(node, call.entries);
  for (const Value* state : call.states) enqueue(node, state, {});
  // Python 2 pickles an OrderedDict's entries as a list of pairs in the arguments.
  if (value.callee() == "collections.OrderedDict" && !call.arguments->items.empty()) {
    for (const Value* pair : call.arguments->items[0]->items) {
      allocation_limit_.charge(sizeof(PathNode));
      if (pair->items.size() == 2) visit_entries(node, pair->items);
    }
  }
  for (const Value* part : {call.arguments, call.keywords, call.callee}) {
    if (part != nullptr) enqueue(node, part, {});
  }
}

void MemberNames::visit_entries(const PathNode& node, const Values& entries) {
  for (size_t i = 0; i < entries.size(); i += 2) {
    const Value& key = *entries[i];
    const bool lists_tensors = key.is_string("_parameters") || key.is_string("_buffers");
    const bool omits_component = lists_tensors || key.is_string("_modules");
    enqueue(node, entries[i + 1], omits_component ? "" : format_name_component(key, i / 2),
            lists_tensors);
    enqueue(node, &key, "keys");
  }
}

void MemberNames::enqueue(const PathNode& from, const Value* value, std::string level,
                          bool lists_tensors) {
  allocation_limit_.charge(sizeof(Value*));
  if (value->kind <= ValueKind::kBytes) return;
  allocation_limit_.charge(sizeof(PathNode) / 2 + level.size());
  std::vector<const PathNode*>& queue = level.empty() ? current_queue_ : next_queue_;
  queue.push_back(
      &path_nodes_.emplace_back(PathNode{value, &from, std::move(level), lists_tensors}));
}

std::vector<std::string> MemberNames::assign_names(const Value& value) {
  std::vector<std::string> names;
  for (const PathNode* last : paths_.at(&value)) {
    std::vector<std::string_view> levels;
    for (const PathNode* node = last; node != nullptr; node = node->parent) {
      allocation_limit_.charge(sizeof(std::string_view) + node->level.size());
      if (!node->level.empty()) levels.push_back(node->level);
    }
    const std::string base =
        levels.empty() ? "data" : fmt::to_string(fmt::join(levels.rbegin(), levels.rend(), "."));
    std::string name = base;
    while (name_counts_[name]++ > 0) name = fmt::format("{}#{}", base, name_counts_[base]++);
    names.push_back(std::move(name));
  }
  return names;
}

}  // namespace ckpt::torch_format
