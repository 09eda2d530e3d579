#include "formats/tree_metadata.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cmath>
#include <utility>

#include "base/strings.h"
#include "base/throw_error.h"
#include "formats/blobs.h"
#include "formats/json.h"
#include "formats/nodes.h"
#include "formats/rank_buffers.h"
#include "formats/utf8.h"
#include "state/names.h"
#include "state/optimizer.h"

namespace ckpt {
namespace {

constexpr int kVersion = 1;
// Saving wraps user values in additional levels, and the JSON wraps the tree in two more.
constexpr int kMaxJsonDepth = 2 * kMaxDepth + 2;

// Indexed by Kind.
constexpr std::array<std::string_view, 13> kKindNames = {
    "none", "bool", "int",    "float",  "string",    "bytes",  "tensor",
    "list", "dict", "record", "object", "attribute", "by_rank"};

/// Thrown for JSON that does not follow the tree metadata schema.
struct MalformedMetadata : std::exception {};

void require(bool condition) {
  if (!condition) throw MalformedMetadata();
}

std::string encode_hex(std::string_view bytes) {
  std::string text;
  text.reserve(2 * bytes.size());
  for (const unsigned char byte : bytes) {
    text += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
  }
  return text;
}

std::string decode_hex(std::string_view text) {
  require(text.size() % 2 == 0);
  std::string bytes(text.size() / 2, '\0');
  for (size_t i = 0; i < bytes.size(); ++i) {
    uint8_t byte = 0;
    const char* end = text.data() + 2 * i + 2;
    require(std::from_chars(end - 2, end, byte, 16).ptr == end);
    bytes[i] = static_cast<char>(byte);
  }
  return bytes;
}

// Values that JSON can represent are stored directly. Any other node is [kind, text, number or
// children...], where non-UTF-8 text is a one-element list with its hex encoding.
Node to_json(const Node& node) {
  const bool readable = node.kind != Kind::kBytes && is_utf8(node.text);
  if (node.kind <= Kind::kInt || (node.kind == Kind::kString && readable) ||
      (node.kind == Kind::kFloat && std::isfinite(std::bit_cast<double>(node.number)))) {
    return node;
  }
  Node list = Node::list();
  list.children.reserve(node.children.size() + 3);
  list.children.push_back(Node::string(kKindNames.at(static_cast<size_t>(node.kind))));
  list.children.push_back(readable ? Node::string(node.text)
                                   : Node::list({Node::string(encode_hex(node.text))}));
  if (node.kind == Kind::kFloat || node.kind == Kind::kTensor) {
    list.children.push_back(Node::integer(node.number));
  }
  for (const Node& child : node.children) list.children.push_back(to_json(child));
  return list;
}

int64_t get_bounded_integer(const Node* json, int64_t min, int64_t max) {
  require(json != nullptr && json->kind == Kind::kInt && json->number >= min &&
          json->number <= max);
  return json->number;
}

Node from_json(const Node& json, int64_t tensors) {
  require(json.kind != Kind::kDict);
  if (json.kind != Kind::kList) return json;
  require(json.children.size() >= 2);
  const auto* kind = std::ranges::find(kKindNames, json.children[0].text);
  require(kind >= &kKindNames[static_cast<size_t>(Kind::kFloat)] && kind != kKindNames.end());
  const Node& text = json.children[1];
  Node node{static_cast<Kind>(kind - kKindNames.begin()), 0,
            text.children.empty() ? text.text : decode_hex(text.children[0].text)};
  const auto rest = std::span(json.children).subspan(2);
  if (node.kind == Kind::kFloat || node.kind == Kind::kTensor) {
    require(rest.size() == 1 && (node.kind == Kind::kTensor || node.text.empty()));
    node.number = node.kind == Kind::kTensor
                      ? get_bounded_integer(rest.data(), 0, tensors - 1)
                      : get_bounded_integer(rest.data(), INT64_MIN, INT64_MAX);
    return node;
  }
  require(rest.empty() || (node.kind >= Kind::kList && node.kind != Kind::kAttribute));
  require(node.kind != Kind::kObject || rest.size() == 1);
  require(node.kind != Kind::kByRank || (!rest.empty() && node.text.empty()));
  node.children.reserve(rest.size());
  for (const Node& child : rest) node.children.push_back(from_json(child, tensors));
  for (size_t i = 0; node.kind == Kind::kDict && i < rest.size(); i += 2) {
    require(i + 1 < rest.size() && is_plain(node.children[i]));
    // Only an in-memory optimizer, never a saved one, has its parameters as a list.
    require(node.children[i] != Node::attribute(optimizer_key::kParameters) ||
            node.children[i + 1].kind != Kind::kList);
  }
  return node;
}

TreeMetadata::Entry read_entry(const Node& json, int64_t index) {
  const Node* name = json.find("name");
  require(name != nullptr);
  TreeMetadata::Entry entry{.devices = {}, .name = name->text};
  if (const Node* tie = json.find("tied_to"))
    entry.tied_to = get_bounded_integer(tie, 0, index - 1);
  if (const Node* role = json.find("role")) {
    entry.role = static_cast<Role>(get_bounded_integer(role, 0, static_cast<int>(Role::kHostOnly)));
  }
  if (const Node* devices = json.find("devices")) {
    for (const Node& device : devices->children) {
      entry.devices.push_back({static_cast<int>(get_bounded_integer(&device, -2, INT16_MAX))});
    }
  }
  if (entry.devices.empty()) entry.devices = {Device::host()};
  return entry;
}

}  // namespace

std::string encode_tree_metadata(const TreeMetadata& metadata) {
  Node tensors = Node::list();
  for (const TreeMetadata::Entry& entry : metadata.tensors) {
    Node& json = tensors.children.emplace_back(Node::dict());
    json.add(Node::string("name"), Node::string(entry.name));
    if (entry.tied_to >= 0) json.add(Node::string("tied_to"), Node::integer(entry.tied_to));
    if (entry.role != Role::kPlain) {
      json.add(Node::string("role"), Node::integer(static_cast<int>(entry.role)));
    }
    if (entry.devices == std::vector{Device::host()}) continue;
    Node devices = Node::list();
    for (const Device device : entry.devices) {
      devices.children.push_back(Node::integer(device.index));
    }
    json.add(Node::string("devices"), std::move(devices));
  }
  Node json = Node::dict();
  json.add(Node::string("version"), Node::integer(kVersion))
      .add(Node::string("ranks"), Node::integer(metadata.ranks))
      .add(Node::string("tree"), to_json(metadata.tree))
      .add(Node::string("tensors"), std::move(tensors));
  check_json_limits(json, kMaxJsonDepth, "the tree metadata");
  return serialize_json(json);
}

TreeMetadata decode_tree_metadata(std::string_view text, const std::string& path) {
  try {
    const Node json = parse_json(text, kMaxJsonDepth);
    if (get_bounded_integer(json.find("version"), 1, INT64_MAX) > kVersion) {
      throw_error(ErrorCode::kVersion, "{} was written by a newer release. Upgrade libckpt.",
                  quote_string(path));
    }
    const Node* tree = json.find("tree");
    const Node* tensors = json.find("tensors");
    require(tree != nullptr && tensors != nullptr);
    TreeMetadata metadata{from_json(*tree, std::ssize(tensors->children))};
    metadata.ranks = static_cast<int>(get_bounded_integer(json.find("ranks"), 1, kMaxSavedRanks));
    for (const Node& entry : tensors->children) {
      metadata.tensors.push_back(read_entry(entry, std::ssize(metadata.tensors)));
    }
    return metadata;
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kVersion) throw;
    if (error.code() == ErrorCode::kInvalid) {
      throw_error(error.code(), "{} has a metadata entry {} that {}.", quote_string(path),
                  quote_string(kTreeMetadataKey), error.what());
    }
  } catch (const MalformedMetadata&) {
  }
  throw_error(ErrorCode::kDamaged,
              "{} is corrupt: its metadata entry {}, which holds its tree and non-tensor values, "
              "is malformed. {}",
              quote_string(path), quote_string(kTreeMetadataKey), kDownloadHint);
}

std::vector<std::pair<std::string, size_t>> list_stored_levels(const Node& node) {
  std::vector<std::pair<std::string, size_t>> levels;
  for (Child& child : list_named_children(node, "")) {
    if (node.kind == Kind::kByRank) child.name.insert(0, "rank");
    levels.emplace_back(std::move(child.name), child.index);
  }
  for (size_t i = 0; node.kind == Kind::kDict && i < node.children.size(); i += 2) {
    if (node.children[i].kind != Kind::kAttribute) continue;
    levels.emplace_back(fmt::format("%{}", format_key_name(Node::string(node.children[i].text))),
                        i + 1);
  }
  return levels;
}

TreeMetadataBuilder::TreeMetadataBuilder(Source& source)
    : source_(source), metadata_{source.tree(), {}, source.info().ranks} {
  pack_rank_buffers(source, metadata_.tree);
}

const TreeMetadata::Entry& TreeMetadataBuilder::add(Node& node, std::string name) {
  const TensorInfo& info = source_.tensor(node.number);
  const auto [first, is_new] = first_entries_.try_emplace(node.number, ids.size());
  ids.push_back(std::exchange(node.number, std::ssize(ids)));
  return metadata_.tensors.emplace_back(
      TreeMetadata::Entry{info.devices, info.role, is_new ? -1 : first->second, std::move(name)});
}

}  // namespace ckpt
