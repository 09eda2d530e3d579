#include "ckpt/checkpoint/train_state.h"

#include "base/strings.h"
#include "base/throw_error.h"
#include "state/names.h"

namespace ckpt {
namespace {

// Limits recursion: a state that contains itself would otherwise overflow the stack.
class NestingGuard {
 public:
  explicit NestingGuard(const std::string& name) {
    if (depth_ == kMaxDepth) {
      throw_invalid_value(name.substr(0, name.find('/')), "it contains itself, or nests too deep.");
    }
    ++depth_;
  }
  NestingGuard(const NestingGuard&) = delete;
  NestingGuard& operator=(const NestingGuard&) = delete;
  ~NestingGuard() { --depth_; }

 private:
  static inline thread_local int depth_ = 0;
};

Node encode_members(Kind kind, const Members& members, Encoder& encoder, const std::string& name) {
  const NestingGuard nesting(name);
  Node node{kind};
  for (const auto& [key, entry] : members) {
    if (kind == Kind::kDict) node.children.push_back(key);
    node.children.push_back(entry.encode(encoder, join(name, format_key_name(key))));
  }
  return node;
}

void decode_members(const Members& members, const Node& change, Decoder& decoder,
                    const std::string& name) {
  // An empty container receives the entire saved container, and cannot create members for it.
  if (change.kind != Kind::kDict || change.text != tag::kUpdate) {
    if ((change.kind == Kind::kDict || change.kind == Kind::kList) && change.children.empty()) {
      return;
    }
    throw_type_mismatch(change, name, "empty");
  }
  std::map<Node, const Entry*> entries;
  for (const auto& [key, entry] : members) entries[key] = &entry;
  for (const Child& child : list_named_children(change, name)) {
    const auto existing = entries.find(*child.key);
    if (existing == entries.end()) {
      decoder.skipped.push_back(child.name);
    } else if (existing->second->decode) {
      existing->second->decode(*child.value, decoder, child.name);
    }
  }
}

}  // namespace

Entry make_container_entry(Kind kind, std::function<Members()> members) {
  const auto shared = std::make_shared<std::function<Members()>>(std::move(members));
  return {[kind, shared](Encoder& encoder, const std::string& name) {
            return encode_members(kind, (*shared)(), encoder, name);
          },
          [shared](const Node& change, Decoder& decoder, const std::string& name) {
            decode_members((*shared)(), change, decoder, name);
          }};
}

TrainState& TrainState::add_entry(std::string_view name, Entry entry) {
  if (root_entry_.encode) {
    throw_error(ErrorCode::kInvalid,
                "cannot add {} to a state that is a single value. Start from an empty TrainState.",
                quote_string(name));
  }
  if (!names_.emplace(name).second) {
    throw_error(ErrorCode::kInvalid, "the state already has {}. Give each value a unique name.",
                quote_string(name));
  }
  members_.emplace_back(plain::from_text(std::string(name)), std::move(entry));
  return *this;
}

Entry TrainState::entry() const {
  return root_entry_.encode ? root_entry_
                            : make_container_entry(Kind::kDict, [this] { return members_; });
}

Entry Adapter<TrainState>::entry(TrainState&& state) {
  const auto owned_state = std::make_shared<TrainState>(std::move(state));
  Entry entry = owned_state->entry();
  entry.encode = [owned_state, encode = entry.encode](Encoder& encoder, const std::string& name) {
    return encode(encoder, name);
  };
  return entry;
}

Entry per_rank(Entry entry) {
  entry.encode = [encode = entry.encode](Encoder& encoder, const std::string& name) {
    return Node::object(tag::kPerRank, encode(encoder, name));
  };
  return entry;
}

Entry replicated(Entry entry) {
  entry.encode = [encode = entry.encode](Encoder& encoder, const std::string& name) {
    Node node = encode(encoder, name);
    for_each_node(Kind::kTensor, node, [&](const Node& leaf) {
      Tensor& tensor = encoder.state.tensors[leaf.number];
      if (tensor.info.role != Role::kBuffer) tensor.replicated = true;
    });
    return node;
  };
  return entry;
}

}  // namespace ckpt
