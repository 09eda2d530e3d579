// A LibTorch archive is a script module without methods: a pickle of nested objects, and the source
// of a class for each, which lists its attributes and their types.
#include <algorithm>
#include <array>
#include <charconv>
#include <deque>

#include "formats/pickle/input.h"
#include "formats/torch/sidecar.h"
#include "formats/torch/writers.h"
#include "state/names.h"

namespace ckpt::torch_format {
namespace {

std::string quote_literal(std::string_view text) {
  std::string result = "\"";
  for (const char c : text) {
    const bool is_plain = c >= ' ' && c <= '~' && c != '"' && c != '\\';
    result += is_plain ? std::string(1, c) : fmt::format("\\{:03o}", static_cast<uint8_t>(c));
  }
  return result + '"';
}

bool is_list_of(const Node& node, Kind kind) {
  return node.kind == Kind::kList && !node.children.empty() &&
         std::ranges::all_of(node.children, [&](const Node& item) { return item.kind == kind; });
}

// Returns the TorchScript type of `node`. Empty for a value that is stored only in the sidecar.
std::string_view get_script_type(const Node& node) {
  if (is_list_of(node, Kind::kInt)) return "List[int]";
  if (is_list_of(node, Kind::kFloat)) return "List[float]";
  constexpr std::array kTypes = {"", "bool", "int", "float", "str", "", "Tensor"};
  return node.kind <= Kind::kTensor ? kTypes[static_cast<size_t>(node.kind)] : "";
}

class ScriptWriter {
 public:
  ScriptWriter(Source& source, StorageTable& storages)
      : source_(source),
        encoder_(source, storages.keys(), pickle::Dialect::kScript, /*keep_numpy=*/false) {}

  std::string serialize_tree(const Node& tree) {
    Module& root = add_module();
    // torch::save stores a single tensor under the key "0".
    const bool is_container = tree.kind == Kind::kDict || tree.kind == Kind::kList;
    if (is_container) add_children(root, tree, "");
    if (!is_container) add(root, "0", tree, "");
    for (size_t i = 0, count = modules_.size(); i < count; ++i) fill_sequential_gaps(modules_[i]);
    return encoder_.write(*root.object);
  }

  [[nodiscard]] std::string generate_code() const {
    std::string text;
    for (const Module& module : modules_) {
      text += fmt::format(
          "class {}(Module):\n  __parameters__ = [{}]\n  __buffers__ = [{}]\n"
          "  __annotations__ = []\n{}",
          module.type, module.parameters, module.buffers, module.annotations);
    }
    return text;
  }

 private:
  struct Module {
    std::string type;
    Value* object = nullptr;
    std::map<std::string, Module*, std::less<>> members{};  // Null for a non-module.
    std::string parameters{};
    std::string buffers{};
    std::string annotations{};
  };

  Module& add_module() {
    const std::string type = modules_.empty() ? "Module" : fmt::format("Module{}", modules_.size());
    Graph& graph = encoder_.graph();
    return modules_.emplace_back(Module{
        type,
        graph.add_instance(graph.add_global("__torch__", type), graph.add(ValueKind::kDict))});
  }

  void declare(Module& owner, std::string_view key, std::string_view type, Value* value,
               Module* submodule, const std::string& name) {
    if (!owner.members.emplace(key, submodule).second) {
      throw_unwritable(name, "has the same dotted name as another entry");
    }
    owner.annotations += fmt::format("  __annotations__[{}] = {}\n", quote_literal(key), type);
    Values& state = owner.object->call->states[0]->items;
    state.insert(state.end(), {encoder_.encode(Node::string(key), name), value});
  }

  Module& get_or_add_submodule(Module& parent, std::string_view path, const std::string& name) {
    Module* owner = &get_owner(parent, path, name);
    const auto iterator = owner->members.find(path);
    if (iterator != owner->members.end() && iterator->second != nullptr) return *iterator->second;
    Module& child = add_module();
    declare(*owner, path, "__torch__." + child.type, child.object, &child, name);
    return child;
  }

  // Returns the submodule that owns the dotted `path`, and reduces `path` to its last component.
  Module& get_owner(Module& parent, std::string_view& path, const std::string& name) {
    Module* owner = &parent;
    for (size_t dot = 0; (dot = path.find('.')) != SIZE_MAX && dot > 0 && dot + 1 < path.size();) {
      owner = &get_or_add_submodule(*owner, path.substr(0, dot), name);
      path.remove_prefix(dot + 1);
    }
    return *owner;
  }

  void add_children(Module& module, const Node& node, const std::string& name) {
    // torch::load requires every submodule, including those without tensors.
    if (const Node* metadata = node.find(Node::attribute("_metadata"))) {
      for (const Child& child : list_named_children(*metadata, {})) {
        if (child.key != nullptr && !child.key->text.empty()) {
          get_or_add_submodule(module, child.key->text, name);
        }
      }
    }
    for (const Child& child : list_named_children(node, name)) {
      const std::string_view level = std::string_view(child.name).substr(child.name.rfind('/') + 1);
      add(module, to_dotted_name(level), *child.value, child.name);
    }
  }

  void add(Module& module, std::string_view key, const Node& node, const std::string& name) {
    const std::string_view type = get_script_type(node);
    if (type.empty()) {
      if (node.kind == Kind::kDict || node.kind == Kind::kList) {
        add_children(get_or_add_submodule(module, key, name), node, name);
      }
      return;
    }
    Module& owner = get_owner(module, key, name);
    declare(owner, key, type, encode_attribute(node, name), nullptr, name);
    if (node.kind != Kind::kTensor) return;
    const bool is_buffer = source_.tensor(node.number).role == Role::kBuffer;
    (is_buffer ? owner.buffers : owner.parameters) += quote_literal(key) + ", ";
  }

  Value* encode_attribute(const Node& node, const std::string& name) {
    if (node.kind == Kind::kList) {
      const char* builder_name =
          is_list_of(node, Kind::kInt) ? "build_intlist" : "build_doublelist";
      return encoder_.graph().add_call(encoder_.intern_global("torch.jit._pickle", builder_name),
                                       {encoder_.encode(Node::list(node.children), name)});
    }
    if (node.kind != Kind::kTensor) return encoder_.encode(node, name);
    const TensorInfo& info = source_.tensor(node.number);
    const bool is_trained =
        node.text.empty() && info.role == Role::kParameter && info.dtype.name.contains("float");
    const bool grad = is_trained || node.text == "parameter" || node.text == "requires_grad";
    return encoder_.encode({Kind::kTensor, node.number, grad ? "requires_grad" : ""}, name);
  }

  // Adds empty modules for the missing indices of a Sequential. Without `_metadata`, these gaps are
  // the only record of its parameterless layers.
  void fill_sequential_gaps(Module& module) {
    uint8_t last = 0;
    for (const auto& [key, member] : module.members) {
      uint8_t index = 0;
      const char* end = key.data() + key.size();
      if (member == nullptr || std::from_chars(key.data(), end, index).ptr != end) return;
      last = std::max(last, index);
    }
    for (int index = 0; index < last; ++index)
      get_or_add_submodule(module, std::to_string(index), {});
  }

  Source& source_;
  Encoder encoder_;
  std::deque<Module> modules_;
};

}  // namespace

void write_script(Source& source, WriteTransaction& output, const FormatOptions& options) {
  StorageTable storages;
  ScriptWriter writer(source, storages);
  std::string pickle = writer.serialize_tree(make_upstream_tree(source));
  ZipWriter zip(source);
  zip.add_bytes(kDirectory + "code/__torch__.py", writer.generate_code());
  zip.add_bytes(kDirectory + "constants.pkl",
                pickle::write({ValueKind::kTuple}, pickle::Dialect::kScript, pickle::kMaxBytes));
  zip.add_bytes(kDirectory + make_sidecar_name(pickle) + ".pkl",
                write_sidecar(source, storages.keys()));
  storages.finish_archive(zip, std::move(pickle));
  zip.write(*output.create_index_file(), options.on_progress);
}

}  // namespace ckpt::torch_format
