#include "checkpoint/convert/pickled_members.h"

#include <map>

#include "base/throw_error.h"
#include "formats/pickle/reader.h"
#include "formats/pickle/writer.h"
#include "state/names.h"

namespace ckpt {

std::string remove_pickled_members(const Node& object, const std::vector<bool>& drop,
                                   const std::string& name) {
  using pickle::Value;
  using pickle::ValueKind;
  const std::vector<Node>& members = object.children[2].children;
  std::map<std::string, const Node*> dropped;  // By key.
  std::map<Node, std::string> kept_keys;       // By tensor.
  for (size_t i = 1; i < members.size(); i += 2) {
    if (drop[i]) {
      dropped.emplace(members[i - 1].text, &members[i]);
    } else if (members[i].kind == Kind::kTensor) {
      kept_keys.emplace(members[i], members[i - 1].text);
    }
  }
  pickle::Graph graph;
  // A reference to a member is the persistent id (kind, key).
  const auto substitute = [&](const Value& value) -> const Value* {
    if (value.kind != ValueKind::kPersistent || value.items[0]->items.size() != 2) return nullptr;
    const pickle::Values& id = value.items[0]->items;
    const auto member = dropped.find(id[1]->text);
    if (member == dropped.end()) return nullptr;
    const auto other = kept_keys.find(*member->second);
    if (other == kept_keys.end()) return graph.add_none();
    return graph.add(ValueKind::kPersistent,
                     {graph.add_tuple({id[0], graph.add_string(other->second)})});
  };
  try {
    pickle::Input input(object.children[1].text);
    return pickle::write(*pickle::read(input, graph), pickle::Dialect::kProtocol4,
                         pickle::kMaxBytes, substitute);
  } catch (const pickle::ParseError& error) {
    throw_error(error.code(), "cannot exclude a part of {}: it {}. Exclude all of it.",
                format_entry_name(name), error.what());
  }
}

}  // namespace ckpt
