#include "formats/torch/sidecar.h"

#include <algorithm>

#include "codec/digest.h"
#include "planning/index/page.h"

namespace ckpt::torch_format {
namespace {

constexpr int64_t kSidecarVersion = 1;

// The serialized form of kNoValue, for a rank that saved no value.
const Node kAbsent = Node::attribute("absent");

Node decode_sidecar_tree(const Value& value, AllocationLimit& allocation_limit) {
  const std::optional<std::string> bytes = as_bytes(value, allocation_limit);
  try {
    return decode_tree(bytes.value_or(""));
  } catch (const Error&) {
    throw_malformed_file("invalid tree in libckpt's sidecar metadata");
  }
}

}  // namespace

std::string make_sidecar_name(std::string_view pickle) {
  return fmt::format("libckpt-{:016x}", compute_digest(pickle).low);
}

void read_sidecar(TorchSource& source, AllocationLimit& allocation_limit, const Storages& storages,
                  std::string sidecar, const std::function<Node(int64_t item)>& add_item) {
  constexpr std::string_view kInvalidSidecar = "invalid libckpt sidecar metadata";
  Graph graph;
  const Values& parts = read_pickle(std::move(sidecar), graph, allocation_limit)->items;
  if (!parts.empty() && parts[0]->number > kSidecarVersion) {
    throw_parse_error(ErrorCode::kVersion, "was written by a newer release of libckpt");
  }
  require(parts.size() == 5 && parts[1]->number > 0 && parts[1]->number <= kMaxSavedRanks,
          kInvalidSidecar);
  Node tree = decode_sidecar_tree(*parts[2], allocation_limit);
  allocation_limit.charge_for_names(tree);
  std::vector<Node> tensors =
      Decoder(source, allocation_limit, storages).decode(*parts[3]).children;
  const Values& roles = parts[4]->items;
  require(roles.size() == tensors.size(), kInvalidSidecar);
  for (size_t i = 0; i < roles.size(); ++i) {
    if (add_item && tensors[i].children.size() == 2) {
      const Device device = parse_location_tag(tensors[i].children[1].text);
      tensors[i] = add_item(tensors[i].children[0].number);
      source.edit_tensor(tensors[i].number).devices = {device};
    }
    const auto role = static_cast<uint64_t>(roles[i]->number);
    require(tensors[i].kind == Kind::kTensor && role <= static_cast<int>(Role::kHostOnly),
            kInvalidSidecar);
    source.edit_tensor(tensors[i].number).role = static_cast<Role>(role);
  }
  for_each_node(Kind::kTensor, tree, [&](Node& leaf) {
    require(leaf.number < std::ssize(tensors), kInvalidSidecar);
    leaf.number = tensors[leaf.number].number;
  });
  for_each_node(Kind::kByRank, tree, [&](Node& node) {
    require(!node.children.empty(), kInvalidSidecar);
    std::ranges::replace(node.children, kAbsent, kNoValue);
  });
  source.finish(std::move(tree), static_cast<int>(parts[1]->number));
}

std::string write_sidecar(Source& source, const StorageKeyCallback& get_storage_key,
                          const std::unordered_map<TensorId, size_t>& items) {
  std::unordered_map<TensorId, std::string> names;
  for (NamedTensor& tensor : list_tensors(source)) names.emplace(tensor.id, std::move(tensor.name));
  Encoder encoder(source, get_storage_key, pickle::Dialect::kProtocol4, /*keep_numpy=*/false);
  Graph& graph = encoder.graph();
  Value* tensors = graph.add(ValueKind::kList);
  Value* roles = graph.add(ValueKind::kList);
  Node tree = source.tree();
  for_each_node(Kind::kByRank, tree,
                [](Node& node) { std::ranges::replace(node.children, kNoValue, kAbsent); });
  std::unordered_map<TensorId, int64_t> indices;
  for_each_node(Kind::kTensor, tree, [&](Node& leaf) {
    const auto [iterator, is_new] = indices.try_emplace(leaf.number, indices.size());
    if (is_new) {
      const auto item = items.find(leaf.number);
      tensors->items.push_back(
          item == items.end()
              ? encoder.encode(Node::tensor(leaf.number), names[leaf.number])
              : graph.add_tuple(
                    {graph.add_integer(static_cast<int64_t>(item->second)),
                     encoder.intern_string(source.tensor(leaf.number).device().name())}));
      roles->items.push_back(graph.add_integer(static_cast<int>(source.tensor(leaf.number).role)));
    }
    leaf.number = iterator->second;
  });
  std::string sidecar = encoder.write(
      *graph.add_tuple({graph.add_integer(kSidecarVersion), graph.add_integer(source.info().ranks),
                        graph.add(ValueKind::kBytes, 0, encode_tree(tree)), tensors, roles}));
  check_sidecar_limits(source.tree(), sidecar.size(), {});
  return sidecar;
}

void check_sidecar_limits(const Node& tree, size_t sidecar_bytes,
                          AllocationLimit allocation_limit) {
  try {
    allocation_limit.add_allowance(sidecar_bytes);
    allocation_limit.charge(sidecar_bytes);
    allocation_limit.charge_for_names(tree);
  } catch (const pickle::ParseError& error) {
    throw_unwritable("", error.what());
  }
}

}  // namespace ckpt::torch_format
