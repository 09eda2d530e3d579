#include "formats/torch/decoder.h"

#include <unordered_set>

#include "base/strings.h"

namespace ckpt::torch_format {
namespace {

bool is_script_object(const Value& value) {
  return value.callee().starts_with("__torch__") && value.call->states.size() == 1;
}

class ScriptModuleFlattener {
 public:
  ScriptModuleFlattener(Decoder& decoder, AllocationLimit& allocation_limit)
      : decoder_(decoder), allocation_limit_(allocation_limit) {}

  Node flatten(const Value& root) {
    require(is_script_object(root), "the root is not a script module");
    weights_only_ = root.find("training") != nullptr;
    visit(root, root.call->states[0]->kind == ValueKind::kDict ? "" : "state", 0);
    return std::move(entries_.add(Node::attribute("_metadata"), std::move(modules_)));
  }

 private:
  void visit(const Value& value, const std::string& name, int depth) {
    if (depth > kMaxDepth) throw_depth_limit();
    allocation_limit_.charge(2 * sizeof(Node) + 2 * name.size());
    // A class with __getstate__, such as a quantized layer's packed weights, may have a non-dict
    // state.
    const Value& state = is_script_object(value) ? *value.call->states[0] : value;
    if (&state == &value || state.kind != ValueKind::kDict) return add(state, name);
    if (used_names_.insert(name + '.').second) modules_.add(Node::string(name), Node::dict());
    for (size_t i = 0; i < state.items.size(); i += 2) {
      require(state.items[i]->kind == ValueKind::kString, "invalid attribute name");
      visit(*state.items[i + 1], (depth > 0 ? name + '.' : "") + state.items[i]->text, depth + 1);
    }
  }

  void add(const Value& value, const std::string& name) {
    Node node = decoder_.decode(value, name);
    if (weights_only_ && is_plain(node)) return;
    if (node.kind == Kind::kTensor) node.text.clear();  // Detached, as in any state dict.
    if (!used_names_.insert(name).second) {
      throw_parse_error(ErrorCode::kInvalid, "has two attributes that are both named {}",
                        quote_string(name));
    }
    entries_.add(Node::string(name), std::move(node));
  }

  Decoder& decoder_;
  AllocationLimit& allocation_limit_;
  bool weights_only_ = false;
  Node entries_ = Node::dict("OrderedDict");
  Node modules_ = Node::dict("OrderedDict");
  std::unordered_set<std::string> used_names_;
};

}  // namespace

Node decode_script_module(const Value& module, Decoder& decoder,
                          AllocationLimit& allocation_limit) {
  return ScriptModuleFlattener(decoder, allocation_limit).flatten(module);
}

}  // namespace ckpt::torch_format
