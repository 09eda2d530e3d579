#include "formats/rank_buffers.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/strings.h"
#include "base/throw_error.h"
#include "formats/ranges.h"
#include "state/by_key.h"
#include "state/replica_buffers.h"

namespace ckpt {
namespace {

// Maps a key of the dict to a list with one item for each rank: an empty list if the rank has no
// value, None for the first rank that has one, and otherwise a list that holds the value.
const Node kRankBuffersKey = Node::attribute("rank_buffers");

// The record type of a packed tensor. Its fields are the id, dtype, element size, shape, role,
// device, node text and element bytes.
constexpr std::string_view kPackedTensor = "packed_tensor";
constexpr size_t kPackedFieldCount = 8;

// Calls `visit(dict, value_index)` for each entry that is_rank_buffer() accepts.
void for_each_rank_buffer(const Source& source, Node& node, const auto& visit) {
  const bool is_replicated = is_replicated_dict(node);
  for (size_t i = 0; i < node.children.size(); ++i) {
    if (node.kind == Kind::kDict && i % 2 == 1 && node.children[i - 1].kind != Kind::kAttribute &&
        is_rank_buffer(source, node.children[i], is_replicated)) {
      visit(node, i);
    } else {
      for_each_rank_buffer(source, node.children[i], visit);
    }
  }
}

class BufferPacker {
 public:
  explicit BufferPacker(Source& source) : source_(source) {}

  void pack_entry(Node& dict, size_t value_index) {
    Node by_rank = std::move(dict.children[value_index]);
    const Node key = dict.children[value_index - 1];
    const Node& first = get_first_rank_value(by_rank);
    dict.children[value_index] = first;
    Node items = Node::list();
    for (Node& value : by_rank.children) {
      Node& item = items.children.emplace_back(&value == &first ? Node() : Node::list());
      if (&value == &first || value == kNoValue) continue;
      for_each_node(Kind::kTensor, value, [&](Node& leaf) { leaf = pack_tensor(leaf, key.text); });
      item.children.push_back(std::move(value));
    }
    if (dict.children[dict.children.size() - 2] != kRankBuffersKey) {
      dict.add(kRankBuffersKey, Node::dict());
    }
    dict.children.back().add(key, std::move(items));
  }

 private:
  Node pack_tensor(const Node& leaf, const std::string& name) {
    const TensorInfo& info = source_.tensor(leaf.number);
    packed_bytes_ += info.bytes();
    if (packed_bytes_ > kMaxPackedBufferBytes) {
      throw_error(
          ErrorCode::kInvalid,
          "this format has one tensor for each name, and keeps at most {} MiB of other ranks' "
          "buffers in its metadata; {} exceeds that. Use libckpt's native format. From that, "
          "`ckpt convert --ranks 1` writes only the first rank's buffers.",
          kMaxPackedBufferBytes >> 20, quote_string(name));
    }
    Node elements{Kind::kBytes, 0, std::string(info.bytes(), '\0')};
    if (info.bytes() > 0) {
      read_elements(source_, leaf.number, Box::from_shape(info.shape), 0,
                    count_elements(info.shape), reinterpret_cast<std::byte*>(elements.text.data()),
                    name);
    }
    return make_record_node(
        kPackedTensor,
        {Node::integer(leaf.number), Node::string(info.dtype.name), Node::integer(info.dtype.size),
         make_shape_node(info.shape), Node::integer(static_cast<int>(info.role)),
         Node::integer(info.device().index), Node::string(leaf.text), std::move(elements)});
  }

  Source& source_;
  int64_t packed_bytes_ = 0;
};

class BufferUnpacker {
 public:
  explicit BufferUnpacker(FileSource& source) : source_(source) {}

  void unpack_tree(Node& node) {
    for (Node& child : node.children) unpack_tree(child);
    Node* attribute = node.find(kRankBuffersKey);
    if (attribute == nullptr) return;
    Node packed = std::move(*attribute);
    erase_entry(node, kRankBuffersKey);
    check_format(packed.kind == Kind::kDict && is_plain(packed));
    NodeKeyMap<Node*> items_by_key;
    for (size_t i = 0; i < packed.children.size(); i += 2) {
      items_by_key[&packed.children[i]] = &packed.children[i + 1];
    }
    for (size_t i = 0; i < node.children.size(); i += 2) {
      // Extracted, so that a repeated key cannot multiply the values.
      const auto items = items_by_key.extract(&node.children[i]);
      if (items.empty()) continue;
      node.children[i + 1] = unpack_entry(std::move(node.children[i + 1]), *items.mapped());
    }
  }

 private:
  Node unpack_entry(Node first_value, const Node& items) {
    check_format(items.kind == Kind::kList && std::ranges::count(items.children, Node()) == 1);
    Node by_rank{Kind::kByRank};
    for (const Node& item : items.children) {
      Node& value = by_rank.children.emplace_back(kNoValue);
      if (item == Node()) std::swap(value, first_value);
      if (item.kind != Kind::kList || item.children.empty()) continue;
      value = item.children[0];
      for_each_node(Kind::kRecord, value, [&](Node& record) {
        if (record.text == kPackedTensor) record = unpack_tensor(record.children);
      });
    }
    return by_rank;
  }

  Node unpack_tensor(std::vector<Node>& fields) {
    check_format(fields.size() == kPackedFieldCount);
    const auto get_integer = [&](size_t index, int64_t min, int64_t max) {
      check_format(fields[index].number >= min && fields[index].number <= max);
      return static_cast<int>(fields[index].number);
    };
    const auto [iterator, is_new] = ids_.try_emplace(fields[0].number);
    if (is_new) {
      TensorInfo info{{fields[1].text, get_integer(2, 1, 16)},
                      to_dims(fields[3]),
                      {Device{get_integer(5, -2, INT16_MAX)}},
                      static_cast<Role>(get_integer(4, 0, static_cast<int>(Role::kHostOnly)))};
      Blob blob{0, 0, std::ssize(fields[7].text), "another rank's buffer"};
      blob.memory =
          make_memory_file(std::make_shared<const std::string>(std::move(fields[7].text)));
      const FileChunk chunk{Box::from_shape(info.shape), source_.blobs().add(blob)};
      iterator->second = source_.add_tensor(std::move(info), {chunk}, blob.name);
    }
    return {Kind::kTensor, iterator->second, fields[6].text};
  }

  void check_format(bool is_valid) const {
    if (is_valid) return;
    throw_error(ErrorCode::kDamaged,
                "{} is corrupt: the per-rank buffers in its metadata are malformed. {}",
                quote_string(source_.info().path), kDownloadHint);
  }

  FileSource& source_;
  std::map<int64_t, TensorId> ids_;  // By the id that a tensor had when it was packed.
};

}  // namespace

bool is_rank_buffer(const Source& source, const Node& value, bool in_replicated_dict) {
  if (value.kind != Kind::kByRank || value.children.size() < 2) return false;
  const Node& first = get_first_rank_value(value);
  if (first.kind == Kind::kNone) return false;
  return in_replicated_dict ||
         (first.kind == Kind::kTensor && source.tensor(first.number).role == Role::kBuffer);
}

void drop_rank_buffers(const Source& source, Node& tree) {
  for_each_rank_buffer(source, tree, [](Node& dict, size_t value_index) {
    dict.children[value_index] = Node(get_first_rank_value(dict.children[value_index]));
  });
}

void pack_rank_buffers(Source& source, Node& tree) {
  BufferPacker packer(source);
  for_each_rank_buffer(
      source, tree, [&](Node& dict, size_t value_index) { packer.pack_entry(dict, value_index); });
}

void unpack_rank_buffers(FileSource& source, Node& tree) {
  BufferUnpacker(source).unpack_tree(tree);
}

}  // namespace ckpt
