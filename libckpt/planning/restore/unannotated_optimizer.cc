#include "planning/restore/unannotated_optimizer.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "base/strings.h"
#include "base/throw_error.h"
#include "state/names.h"
#include "state/training_directory.h"
#include "state/wrappers.h"

namespace ckpt {
namespace {

namespace key = optimizer_key;

using Parameters = std::span<const OptimizerParameter>;
using SavedIndices = std::vector<std::optional<size_t>>;

const SavedEntry* find_saved_entry(const MatchContext& context, const std::string& target_name) {
  const auto existing = context.state_dicts.by_target_name.find(target_name);
  return existing != context.state_dicts.by_target_name.end() ? &existing->second : nullptr;
}

enum class NameSource { kModuleKey, kFullName, kParamNames };

// Returns the names that the saving program may have used for the parameter `target`. Each
// `name_source` is tried for all parameters at once.
std::vector<std::string> list_candidate_names(const MatchContext& context,
                                              const OptimizerParameter& target,
                                              NameSource name_source) {
  const TensorNames& names = context.names[target.tensor];
  if (name_source == NameSource::kParamNames) return {target.declared_name};
  std::vector<std::string> result;
  for (const std::string& name : names.full) {
    const SavedEntry* entry = find_saved_entry(context, name);
    const std::string& saved_name = entry != nullptr ? entry->name : name;
    result.push_back(to_dotted_name(name_source == NameSource::kModuleKey
                                        ? saved_name.substr(saved_name.rfind('/') + 1)
                                        : saved_name));
  }
  return result;
}

SavedIndices pair_by_name(const MatchContext& context, Parameters target, Parameters saved) {
  SavedIndices best(target.size());
  int64_t max_count = 0;
  for (const bool strip : {false, true}) {
    const auto normalize = [&](const std::string& name) {
      return strip ? strip_wrappers(name) : name;
    };
    std::unordered_multimap<std::string, size_t> indices;
    for (size_t i = 0; i < saved.size(); ++i) {
      if (!saved[i].declared_name.empty()) indices.emplace(normalize(saved[i].declared_name), i);
    }
    for (const auto name_source :
         {NameSource::kModuleKey, NameSource::kFullName, NameSource::kParamNames}) {
      SavedIndices saved_indices(target.size());
      std::set<size_t> matched;
      for (size_t i = 0; i < target.size(); ++i) {
        for (const std::string& name : list_candidate_names(context, target[i], name_source)) {
          if (indices.count(normalize(name)) == 1)
            saved_indices[i] = indices.find(normalize(name))->second;
          if (saved_indices[i]) break;
        }
        if (saved_indices[i]) matched.insert(*saved_indices[i]);
      }
      if (std::ssize(matched) > max_count) best = std::move(saved_indices);
      max_count = std::max(max_count, std::ssize(matched));
    }
  }
  return best;
}

// Returns the saved position of each parameter, assuming that both optimizers received parameters
// in module order. The module's saved state dict shows its order. Trainer is known to use module
// order, but its weights file does not show it, so the target module's order applies.
std::vector<size_t> infer_saved_order(const MatchContext& context, Parameters target) {
  const bool is_from_trainer = context.source.info().format == training_format::kTrainer;
  const auto get_saved_index = [&](const SavedEntry* entry) {
    return is_from_trainer && entry->saved_index < 0 ? entry->target_index : entry->saved_index;
  };
  std::map<std::pair<const Node*, std::string>, std::vector<std::pair<size_t, const SavedEntry*>>>
      runs;
  for (size_t i = 0; i < target.size(); ++i) {
    const TensorNames& names = context.names[target[i].tensor];
    const SavedEntry* first = nullptr;  // A tied parameter is listed where it first appears.
    for (const std::string& name : names.full) {
      const SavedEntry* entry = find_saved_entry(context, name);
      if (entry == nullptr || get_saved_index(entry) < 0) continue;
      if (first == nullptr || get_saved_index(entry) < get_saved_index(first)) first = entry;
    }
    if (first != nullptr) runs[{target[i].group, names.owner}].emplace_back(i, first);
  }
  std::vector<size_t> positions(target.size());
  std::iota(positions.begin(), positions.end(), 0);
  for (const auto& [owner, run] : runs) {
    if (!is_from_trainer &&
        !std::ranges::is_sorted(run, {}, [](const auto& p) { return p.second->target_index; }))
      continue;
    auto sorted = run;
    std::ranges::sort(sorted, {}, [&](const auto& p) { return get_saved_index(p.second); });
    for (size_t i = 0; i < run.size(); ++i) positions[sorted[i].first] = run[i].first;
  }
  return positions;
}

SavedIndices pair_by_position(const MatchContext& context, const std::string& name,
                              Parameters target, Parameters saved) {
  for (size_t i = 1; i < target.size(); ++i) {
    if ((target[i].group == target[i - 1].group) == (saved[i].group == saved[i - 1].group))
      continue;
    throw_error(
        ErrorCode::kMismatch,
        "{} was saved by position, in groups of other sizes than the target's, so it is ambiguous "
        "which state belongs to which parameter. Build the groups as they were saved, or exclude "
        "it.",
        format_entry_name(name));
  }
  const std::vector<size_t> reordered = infer_saved_order(context, target);
  const auto is_compatible = [&](size_t i, size_t position) {
    return !find_mismatched_state_shape(context.source, saved[position].state,
                                        context.target.tensors[target[i].tensor].info.shape);
  };
  bool is_compatible_as_is = true;
  bool is_compatible_reordered = true;
  const OptimizerParameter* moved = nullptr;
  for (size_t i = 0; i < target.size(); ++i) {
    if (reordered[i] == i) continue;
    is_compatible_as_is = is_compatible_as_is && is_compatible(i, i);
    is_compatible_reordered = is_compatible_reordered && is_compatible(i, reordered[i]);
    if (moved == nullptr && saved[i].state != nullptr) moved = &target[i];
  }
  if (moved != nullptr && is_compatible_as_is && is_compatible_reordered) {
    throw_error(
        ErrorCode::kMismatch,
        "{} was saved by position, but the saved model lists {} at another index than the target, "
        "so it is ambiguous which state belongs to which parameter. Pass the optimizer its "
        "parameters in the saved order. If they already are, restore the optimizer separately.",
        format_entry_name(name), format_entry_name(context.names[moved->tensor].full[0]));
  }
  SavedIndices saved_indices;
  for (size_t i = 0; i < target.size(); ++i)
    saved_indices.emplace_back(is_compatible_reordered ? reordered[i] : i);
  return saved_indices;
}

}  // namespace

SavedIndices pair_unannotated_parameters(const MatchContext& context, const std::string& name,
                                         Parameters target, Parameters saved) {
  SavedIndices saved_indices = pair_by_name(context, target, saved);
  const bool has_match =
      std::ranges::any_of(saved_indices, [](const auto& p) { return p.has_value(); });
  return has_match || target.size() != saved.size()
             ? saved_indices
             : pair_by_position(context, name, target, saved);
}

// Factored moments have extents of 1, or in Transformers' Adafactor lack one dimension. If a first
// moment has the parameter's shape, the other tensors may have any shape, as in 8-bit optimizers.
// L-BFGS stores flat vectors over all parameters in the state of the first.
std::optional<Dims> find_mismatched_state_shape(const Source& source, const Node* state,
                                                const Dims& shape) {
  if (state == nullptr || state->find("func_evals") != nullptr) return std::nullopt;
  std::optional<Dims> mismatch;
  for (size_t i = 1; i < state->children.size(); i += 2) {
    if (state->children[i].kind != Kind::kTensor) continue;
    const Dims& saved_shape = source.tensor(state->children[i].number).shape;
    if (count_elements(saved_shape) == 1) continue;
    const std::string& name = state->children[i - 1].text;
    if (saved_shape == shape && (name == "exp_avg" || name == "state1")) return std::nullopt;
    Dims expected_shape = shape;
    if (shape.size() > 1 && name == "exp_avg_sq_row") expected_shape.pop_back();
    if (shape.size() > 1 && name == "exp_avg_sq_col")
      expected_shape.erase(expected_shape.end() - 2);
    const auto is_broadcastable = [](int64_t actual, int64_t expected) {
      return actual == expected || actual == 1;
    };
    if (!mismatch && !std::ranges::equal(saved_shape, expected_shape, is_broadcastable))
      mismatch = saved_shape;
  }
  return mismatch;
}

std::optional<Node> unflatten_optimizer(const Node& dict) {
  Node state = Node::dict();
  Node groups = Node::list();
  std::map<std::string, size_t> indices;  // By the part of a key before its last dot.
  for (const Child& child : list_named_children(dict, {})) {
    const std::string text = child.key != nullptr ? child.key->text : "";
    const size_t first = text.find('.');
    const size_t last = text.rfind('.');
    const bool is_state = text.substr(0, first) == key::kState;
    if (first == last || (!is_state && text.substr(0, first) != key::kGroups)) return std::nullopt;
    const Node parameter = Node::string(text.substr(first + 1, last - first - 1));
    std::vector<Node>& entries = is_state ? state.children : groups.children;
    const auto [existing, inserted] =
        indices.try_emplace(text.substr(0, last), entries.size() + is_state);
    if (inserted && is_state) state.add(parameter, Node::dict());
    if (inserted && !is_state) {
      entries.push_back(Node::dict().add(Node::string(key::kParams), Node::list({parameter})));
    }
    entries[existing->second].add(Node::string(text.substr(last + 1)), *child.value);
  }
  if (groups.children.empty()) return std::nullopt;
  return Node::dict()
      .add(Node::string(key::kState), std::move(state))
      .add(Node::string(key::kGroups), std::move(groups));
}

}  // namespace ckpt
