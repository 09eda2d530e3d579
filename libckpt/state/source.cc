#include "ckpt/state/source.h"

#include <unordered_map>
#include <utility>

#include "state/likely_parameters.h"
#include "state/names.h"
#include "state/optimizer.h"
#include "state/training_directory.h"

namespace ckpt {
namespace {

class TensorLister {
 public:
  TensorLister(Source& source, const CorruptionHandler& on_corruption)
      : source_(source), on_corruption_(on_corruption) {}

  void visit_node(const Node& node, NamedTensor entry) {
    if (is_plain(node)) return;
    if (const auto existing = parameters_.find(entry.name); existing != parameters_.end()) {
      entry.parameter = existing->second;
    }
    if (node.is_object(tag::kOptimizer)) {
      for (const OptimizerParameter& parameter :
           OptimizerView(node.unwrap_objects(), entry.name).parameters) {
        parameters_[parameter.state_name] = parameter.full_name;
      }
    }
    if (is_optimizer_dict(node) &&
        node.find(Node::attribute(optimizer_key::kParameters)) == nullptr) {
      unannotated_optimizers_.emplace_back(node, entry.name);
    }
    if (node.kind == Kind::kTensor) {
      entry.id = node.number;
      entry.type = node.text;
      tensors.push_back(std::move(entry));
    } else if (node.kind == Kind::kByRank) {
      entry.rank_count = source_.rank_count(node);
      for (entry.rank = 0; entry.rank < entry.rank_count; ++entry.rank) {
        if (const Node* value = try_get_rank_value(node, entry)) visit_node(*value, entry);
      }
    } else {
      for (Child& child : list_named_children(node, std::exchange(entry.name, {}))) {
        entry.name = std::move(child.name);
        visit_node(*child.value, entry);
      }
    }
  }

  void infer_parameters() {
    if (unannotated_optimizers_.empty()) return;
    const auto names = infer_optimizer_parameters(source_, tensors, unannotated_optimizers_);
    for (NamedTensor& tensor : tensors) {
      const auto existing = names.find(tensor.name.substr(0, tensor.name.rfind('/')));
      if (existing != names.end()) tensor.parameter = existing->second;
    }
  }

  std::vector<NamedTensor> tensors;

 private:
  const Node* try_get_rank_value(const Node& node, const NamedTensor& entry) {
    try {
      return source_.rank_value(node, entry.rank, entry.name);
    } catch (const Error& error) {
      if (!on_corruption_ || error.code() != ErrorCode::kDamaged) throw;
      on_corruption_(entry.name, error);
      return nullptr;
    }
  }

  Source& source_;
  const CorruptionHandler& on_corruption_;
  std::unordered_map<std::string, std::string> parameters_;
  std::vector<OptimizerView> unannotated_optimizers_;
};

}  // namespace

int Source::rank_count(const Node& by_rank) const {
  return by_rank.children.empty() ? info().ranks : static_cast<int>(by_rank.children.size());
}

const Node* Source::rank_value(const Node& by_rank, int rank, const std::string& name) {
  if (rank >= rank_count(by_rank)) return nullptr;
  if (by_rank.children.empty()) return find_stored_value(by_rank.number, rank, name);
  const Node& value = by_rank.children[rank];
  return value.kind == Kind::kNone && value.number != 0 ? nullptr : &value;
}

std::vector<NamedTensor> list_tensors(Source& source, const CorruptionHandler& on_corruption) {
  const std::vector<Node>& entries = source.tree().children;
  for (size_t i = 1; i < entries.size(); i += 2) {
    if (!on_corruption) check_entry(entries[i]);
    if (const auto error = get_entry_error(entries[i])) on_corruption(entries[i - 1].text, *error);
  }
  TensorLister lister(source, on_corruption);
  lister.visit_node(source.tree(), {});
  lister.infer_parameters();
  return std::move(lister.tensors);
}

}  // namespace ckpt
