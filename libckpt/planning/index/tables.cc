#include "planning/index/tables.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/strings.h"
#include "base/throw_error.h"
#include "state/large_trees.h"

namespace ckpt {
namespace {

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

constexpr size_t kMaxDimensions = 64;
constexpr size_t kMaxDtypeNameBytes = 64;
// Twice the limit, because a save adds levels to the tree.
constexpr int kMaxStoredDepth = 2 * kMaxDepth;

bool has_number(Kind kind) {
  return kind == Kind::kBool || kind == Kind::kInt || kind == Kind::kFloat ||
         kind == Kind::kTensor || kind == Kind::kByRank;
}
bool has_text(Kind kind) { return kind >= Kind::kString && kind != Kind::kByRank; }
bool has_children(Kind kind) { return kind >= Kind::kList && kind != Kind::kAttribute; }

bool is_valid_element_size(int size) {
  return size <= 16 && std::has_single_bit(static_cast<unsigned>(size)) && size > 0;
}

bool is_storable_shape(const TensorInfo& info) {
  int64_t bytes =
      int64_t{2} * info.dtype.size;  // Doubled, so that a sum of two coordinates fits too.
  return std::ranges::all_of(info.shape, [&](int64_t extent) {
    return extent >= 0 && !__builtin_mul_overflow(bytes, std::max<int64_t>(extent, 1), &bytes);
  });
}

struct TreeSize {
  void add(const Node& node, int depth = 0) {
    if (depth > kMaxStoredDepth) {
      throw_error(ErrorCode::kInvalid,
                  "the state nests deeper than the limit of {} levels. Flatten it.", kMaxDepth);
    }
    ++kinds;
    numbers += int{has_number(node.kind)} + int{has_text(node.kind)} + int{has_children(node.kind)};
    text += node.text.size();
    for (const Node& child : node.children) add(child, depth + 1);
  }

  [[nodiscard]] size_t bytes() const { return kinds + numbers * sizeof(int64_t) + text; }

  size_t kinds = 0;
  size_t numbers = 0;
  size_t text = 0;
};

struct TreeWriter {
  void write(const Node& node) {
    *kinds++ = std::to_underlying(node.kind);
    if (has_number(node.kind)) *numbers++ = node.number;
    if (has_text(node.kind)) *numbers++ = std::ssize(node.text);
    if (has_children(node.kind)) *numbers++ = std::ssize(node.children);
    text = std::copy(node.text.begin(), node.text.end(), text);
    for (const Node& child : node.children) write(child);
  }

  uint8_t* kinds = nullptr;
  int64_t* numbers = nullptr;
  uint8_t* text = nullptr;
};

class TreeReader {
 public:
  TreeReader(const fb::Tree& tree, int64_t tensor_count)
      : kinds_(tree.kinds()->Data(), tree.kinds()->size()),
        numbers_(tree.numbers()->Data(), tree.numbers()->size() * sizeof(int64_t)),
        text_(reinterpret_cast<const char*>(tree.text()->Data()), tree.text()->size()),
        unassigned_node_count_(kinds_.size()),
        tensor_count_(tensor_count) {}

  void read(Node& node, int depth) {
    require_valid(!kinds_.empty() && depth <= kMaxStoredDepth, "tree");
    require_valid(kinds_[0] <= std::to_underlying(Kind::kByRank), "node kind");
    node.kind = static_cast<Kind>(kinds_[0]);
    kinds_ = kinds_.subspan(1);
    if (has_number(node.kind)) node.number = read_number();
    if (has_text(node.kind)) {
      node.text = text_.substr(0, read_count(text_.size()));
      text_.remove_prefix(node.text.size());
    }
    if (has_children(node.kind)) {
      const size_t children = read_count(unassigned_node_count_);
      reserve_children(node, children);
      node.children.resize(children);
    }
    unassigned_node_count_ -= node.children.size();
    require_valid(node.kind != Kind::kDict || node.children.size() % 2 == 0, "dict");
    require_valid(node.kind != Kind::kObject || node.children.size() == 1, "object");
    require_valid(node.kind != Kind::kTensor || (node.number >= 0 && node.number < tensor_count_),
                  "tensor reference");
    for (Node& child : node.children) read(child, depth + 1);
  }

 private:
  int64_t read_number() {
    require_valid(!numbers_.empty(), "tree");
    int64_t value = 0;
    std::memcpy(&value, numbers_.data(), sizeof value);  // It may be aligned to 4 bytes only.
    numbers_ = numbers_.subspan(sizeof value);
    return value;
  }

  size_t read_count(size_t max_value) {
    const auto value = static_cast<size_t>(read_number());
    require_valid(value <= max_value, "tree");
    return value;
  }

  std::span<const uint8_t> kinds_;
  std::span<const uint8_t> numbers_;
  std::string_view text_;
  size_t unassigned_node_count_;  // Nodes not yet assigned to a parent. Bounds allocations.
  int64_t tensor_count_;
};

}  // namespace

void throw_malformed(std::string_view what) {
  throw_error(ErrorCode::kDamaged, "is malformed (bad {})", what);
}

flatbuffers::Offset<fb::Tree> write_tree(Builder& builder, const Node& tree) {
  TreeSize size;
  size.add(tree);
  check_stored_tree_size(size.bytes());
  TreeWriter writer;
  const auto text = builder.CreateUninitializedVector(size.text, &writer.text);
  const auto numbers = builder.CreateUninitializedVector(size.numbers, &writer.numbers);
  const auto kinds = builder.CreateUninitializedVector(size.kinds, &writer.kinds);
  // The builder may have reallocated its buffer.
  writer.text = flatbuffers::GetMutableTemporaryPointer(builder, text)->Data();
  writer.numbers = flatbuffers::GetMutableTemporaryPointer(builder, numbers)->data();
  writer.write(tree);
  return fb::CreateTree(builder, kinds, numbers, text);
}

Node read_tree(const fb::Tree& tree, int64_t tensor_count) {
  Node root;
  TreeReader(tree, tensor_count).read(root, 0);
  return root;
}

flatbuffers::Offset<fb::Tensor> write_tensor(Builder& builder, const TensorInfo& info,
                                             uint32_t layout) {
  if (info.shape.size() > kMaxDimensions) {
    throw_error(ErrorCode::kInvalid, "a tensor has {} dimensions. Reshape it to {} or fewer.",
                info.shape.size(), kMaxDimensions);
  }
  if (!is_valid_element_size(info.dtype.size) || info.dtype.name.size() > kMaxDtypeNameBytes) {
    throw_error(
        ErrorCode::kInvalid,
        "cannot store the dtype {} of {} bytes: the element size must be 1, 2, 4, 8 or 16, and "
        "the limit for the name is {} bytes.",
        quote_string(info.dtype.name), info.dtype.size, kMaxDtypeNameBytes);
  }
  if (!is_storable_shape(info)) {
    throw_error(
        ErrorCode::kInvalid,
        "cannot store a tensor of shape {}: its nonzero extents exceed the limit of 2^62 bytes.",
        format_shape(info.shape));
  }
  const auto dtype = builder.CreateSharedString(info.dtype.name);
  const auto shape = builder.CreateVector(info.shape);
  const auto devices = builder.CreateVector<int16_t>(
      info.devices.size(), [&](size_t i) { return static_cast<int16_t>(info.devices[i].index); });
  return fb::CreateTensor(builder, dtype, info.dtype.size, shape, devices,
                          std::to_underlying(info.role), layout);
}

TensorInfo read_tensor(const fb::Tensor& tensor) {
  require_valid(is_valid_element_size(tensor.element_size()), "dtype");
  require_valid(tensor.role() <= std::to_underlying(Role::kHostOnly), "role");
  require_valid(
      tensor.shape()->size() <= kMaxDimensions && tensor.dtype()->size() <= kMaxDtypeNameBytes,
      "tensor");
  require_valid(tensor.devices()->size() > 0, "device");
  TensorInfo info{{tensor.dtype()->str(), tensor.element_size()},
                  read_numbers(tensor.shape()),
                  {},
                  static_cast<Role>(tensor.role())};
  for (const int16_t index : *tensor.devices()) {
    require_valid(index >= Device::host().index, "device");
    info.devices.push_back({index});
  }
  require_valid(is_storable_shape(info), "shape");
  return info;
}

flatbuffers::Offset<flatbuffers::Vector<const fb::Extent*>> write_extents(
    Builder& builder, std::span<const Extent> extents) {
  std::vector<fb::Extent> items;
  items.reserve(extents.size());
  for (const Extent& e : extents) {
    items.emplace_back(e.offset, e.size, e.part, e.digest.low, e.digest.high);
  }
  return builder.CreateVectorOfStructs(items);
}

std::vector<Extent> read_extents(const flatbuffers::Vector<const fb::Extent*>& extents,
                                 std::span<const int64_t> part_sizes) {
  std::vector<Extent> result;
  result.reserve(extents.size());
  for (size_t i = 0; i < extents.size(); ++i) {
    fb::Extent e;
    std::memcpy(&e, extents.Data() + i * sizeof e, sizeof e);
    require_valid(e.size() == 0 || (e.part() < part_sizes.size() && e.offset() >= 0 &&
                                    e.offset() <= part_sizes[e.part()] - e.size()),
                  "extent");
    result.push_back({e.offset(), e.size(), e.part(), {e.digest_low(), e.digest_high()}});
  }
  return result;
}

}  // namespace ckpt
