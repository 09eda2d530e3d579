#include "ckpt/libtorch/load.h"

#include "base/strings.h"
#include "checkpoint/load.h"
#include "ckpt/formats/open.h"
#include "state/names.h"
#include "torch_tensors.h"

namespace ckpt {

struct Loaded::Contents {
  Node tree;
  libtorch::TorchTensors tensors{};
  std::map<std::string, const Node*, std::less<>> by_name{};

  void add_to_index(const Node& node, const std::string& name) {
    by_name.emplace(name, &node);
    for (const Child& child : list_named_children(node, name)) {
      add_to_index(*child.value, child.name);
    }
  }
};

Loaded Loaded::operator[](std::string_view name) const {
  const std::string full_name = join(name_, name);
  if (const auto iterator = contents_->by_name.find(full_name);
      iterator != contents_->by_name.end()) {
    return {contents_, *iterator->second, full_name};
  }
  std::vector<std::string> names;
  for (Child& child : list_named_children(*node_, name_)) names.push_back(std::move(child.name));
  throw Error(ErrorCode::kNotFound,
              c10::str("the checkpoint has no ", quote_string(full_name), ".",
                       names.empty() ? "" : " It has " + format_names(names) + "."));
}

bool Loaded::contains(std::string_view name) const {
  return contents_->by_name.contains(join(name_, name));
}

std::vector<std::pair<std::string, Loaded>> Loaded::items() const {
  std::vector<std::pair<std::string, Loaded>> items;
  for (const Child& child : list_named_children(*node_, "")) {
    const std::string name = child.name.empty() ? name_ : join(name_, child.name);
    items.emplace_back(child.name, Loaded(contents_, *child.value, name));
  }
  return items;
}

std::map<std::string, at::Tensor> Loaded::tensors() const {
  std::map<std::string, at::Tensor> tensors;
  const std::string prefix = join(name_, "");
  for (auto entry = contents_->by_name.lower_bound(prefix);
       entry != contents_->by_name.end() && entry->first.starts_with(prefix); ++entry) {
    const Node& node = entry->second->unwrap_objects();
    if (node.kind != Kind::kTensor) continue;
    tensors.emplace(entry->first.substr(prefix.size()),
                    contents_->tensors.get_received(node, entry->first));
  }
  return tensors;
}

at::Tensor Loaded::tensor() const { return contents_->tensors.get_received(*node_, name_); }

Loaded load(const Path& path, const DeviceMap& device_map) {
  const std::unique_ptr<Source> source = open(path);
  LoadPlan plan = plan_load(*source, device_map);
  const auto contents = std::make_shared<Loaded::Contents>();
  Streams streams;
  std::vector<Read> reads;
  for (const TensorAllocation& allocation : plan.allocations) {
    const TensorInfo& saved = source->tensor(allocation.saved);
    if (auto view =
            contents->tensors.allocate_tensor(allocation, saved.dtype, saved.shape, streams)) {
      reads.push_back({allocation.saved, std::move(*view), allocation.name});
    }
  }
  source->read(reads, {streams});
  contents->tree = std::move(plan.tree);
  contents->add_to_index(contents->tree, "");
  return {contents, contents->tree, ""};
}

}  // namespace ckpt
