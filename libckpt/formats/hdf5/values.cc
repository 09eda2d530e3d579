#include "formats/hdf5/values.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cstring>

#include "base/throw_error.h"
#include "formats/file_source.h"
#include "formats/hdf5/types.h"
#include "formats/json.h"
#include "formats/utf8.h"

namespace ckpt::hdf5 {
namespace {

// NumPy's kind character for each dtype family.
constexpr std::array<std::pair<std::string_view, char>, 5> kNumpyKinds = {
    {{"bool", 'b'}, {"int", 'i'}, {"uint", 'u'}, {"float", 'f'}, {"complex", 'c'}}};

// Returns the NumPy descriptor of `type`, as in a .npy header, or nullopt if there is none.
std::optional<Node> to_numpy_descriptor(hid_t type, int depth = 0) {
  const size_t size = get_api().H5Tget_size(type);
  if (const std::optional<Element> element = to_element(type)) {
    const std::string& name = element->dtype.name;
    if (element->is_padded || name == "complex32" || name.starts_with("float8")) {
      return std::nullopt;
    }
    for (const auto& [family, letter] : kNumpyKinds) {
      if (!name.starts_with(family)) continue;
      const char order = size == 1 ? '|' : element->swap_width != 0 ? '>' : '<';
      return Node::string(fmt::format("{}{}{}", order, letter, size));
    }
  }
  const H5T_class_t type_class = get_api().H5Tget_class(type);
  if ((type_class == H5T_STRING && get_api().H5Tis_variable_str(type) == 0) ||
      type_class == H5T_OPAQUE) {
    return Node::string(fmt::format("|{}{}", type_class == H5T_STRING ? 'S' : 'V', size));
  }
  if (type_class != H5T_COMPOUND || depth > 8) return std::nullopt;
  Node fields = Node::list();
  size_t end = 0;
  const auto pad_to = [&](size_t offset) {
    if (offset <= end) return;
    fields.children.push_back(
        make_tuple_node({Node::string(""), Node::string(fmt::format("|V{}", offset - end))}));
  };
  for (int i = 0; i < get_api().H5Tget_nmembers(type); ++i) {
    const Handle member(get_api().H5Tget_member_type(type, i));
    const size_t offset = get_api().H5Tget_member_offset(type, i);
    const std::optional<Node> inner = to_numpy_descriptor(member, depth + 1);
    if (!inner || offset < end) return std::nullopt;
    pad_to(offset);
    fields.children.push_back(
        make_tuple_node({Node::string(percent_encode(get_member_name(type, i), {})), *inner}));
    end = offset + get_api().H5Tget_size(member);
  }
  pad_to(size);
  return fields;
}

std::optional<Handle> parse_numpy_descriptor(std::string_view descriptor, size_t& size) {
  if (descriptor.size() < 3) return std::nullopt;
  std::from_chars(descriptor.data() + 2, descriptor.data() + descriptor.size(), size);
  if (descriptor[1] == 'S' && size > 0 && size <= INT32_MAX) return make_string_type(size);
  const auto* family =
      std::ranges::find(kNumpyKinds, descriptor[1], [](auto& f) { return f.second; });
  if (family == kNumpyKinds.end() || size > 16 || !std::has_single_bit(size)) return std::nullopt;
  auto type =
      make_type({descriptor[1] == 'b' ? "bool" : fmt::format("{}{}", family->first, 8 * size),
                 static_cast<int>(size)});
  if (type && descriptor[0] == '>') check(get_api().H5Tset_order(*type, H5T_ORDER_BE));
  return type;
}

// An H5T_conv_t from a variable-length string to a 4-byte opaque type. Extracts the length from the
// string's on-disk descriptor, which is a 32-bit length followed by a heap address.
herr_t convert_to_length(hid_t source_type, hid_t target_type, H5T_cdata_t* state, size_t count,
                         size_t stride, size_t /*background_stride*/, void* buffer,
                         void* /*background*/, hid_t /*transfer_list*/) {
  if (state->command == H5T_CONV_INIT) {
    state->need_bkg = H5T_BKG_NO;
    return get_api().H5Tget_size(target_type) == sizeof(uint32_t) ? 0 : -1;
  }
  if (state->command != H5T_CONV_CONV) return 0;
  const size_t source_size = get_api().H5Tget_size(source_type);
  auto* const bytes = static_cast<std::byte*>(buffer);
  for (size_t i = 0; i < count; ++i) {
    uint32_t length = 0;
    // A fill value arrives as a pointer to a string that is in memory already.
    if (source_size > sizeof(char*)) {
      std::memcpy(&length, bytes + i * (stride != 0 ? stride : source_size), sizeof length);
    }
    std::memcpy(bytes + i * (stride != 0 ? stride : sizeof length), &length, sizeof length);
  }
  return 0;
}

// Returns the declared lengths of `count` variable-length strings without reading the strings, for
// which libhdf5 would allocate those lengths before validating them.
std::vector<uint32_t> read_string_lengths(int64_t count, const Transfer& read) {
  const Handle length_type(get_api().H5Tcreate(H5T_OPAQUE, sizeof(uint32_t)));
  static const herr_t kRegistration =
      get_api().H5Tregister(H5T_PERS_SOFT, "libckpt string length", make_string_type(H5T_VARIABLE),
                            length_type, convert_to_length);
  check(kRegistration);
  std::vector<uint32_t> lengths(count);
  if (count > 0) check(read(length_type, lengths.data()));
  return lengths;
}

Node read_strings(hid_t type, const Dims& shape, const Transfer& read,
                  AllocationLimit& allocation_limit) {
  allocation_limit.charge(count_elements(shape), sizeof(Node));
  const std::vector<uint32_t> lengths = read_string_lengths(count_elements(shape), read);
  for (const uint32_t length : lengths) allocation_limit.charge_for_string(length);
  std::vector<char*> texts(count_elements(shape));
  if (!texts.empty()) check(read(type, texts.data()));
  Node items = Node::list();
  for (char* text : texts) {
    Node& item = items.children.emplace_back(Node::string(text != nullptr ? text : ""));
    get_api().H5free_memory(text);
    if (!is_utf8(item.text)) item.kind = Kind::kBytes;
  }
  // Fill values have no declared length.
  for (size_t i = 0; i < lengths.size(); ++i) {
    if (lengths[i] == 0) allocation_limit.charge(std::ssize(items.children[i].text), 1);
  }
  if (shape.size() > 1) return make_record_node("numpy.objects", {make_shape_node(shape), items});
  return shape.empty() ? std::move(items.children[0]) : std::move(items);
}

bool is_text(const Node& node) {
  return node.kind == Kind::kString && !node.text.contains('\0') && is_utf8(node.text);
}

using Write = std::function<void(hid_t, hid_t, const void*)>;

bool write_array(const Node& array, const Write& write) {
  const std::vector<Node>& parts = array.children;
  if (parts.size() != 3 || parts[1].children.size() > H5S_MAX_RANK) return false;
  size_t bytes = 0;
  const std::optional<Handle> type = parse_numpy_descriptor(parts[0].text, bytes);
  Dims shape;
  for (const Node& extent : parts[1].children) {
    if (extent.number < 0 || __builtin_mul_overflow(bytes, extent.number, &bytes)) return false;
    shape.push_back(extent.number);
  }
  if (!type || bytes != parts[2].text.size()) return false;
  write(*type, make_dataspace(shape), parts[2].text.data());
  return true;
}

}  // namespace

void AllocationLimit::charge(int64_t count, int64_t size) {
  if (count < 0 || count > (kMaxTreeBytes - used_bytes_) / std::max<int64_t>(size, 1)) {
    throw_error(ErrorCode::kInvalid,
                "has more names, attributes and other non-tensor values than the limit of {} MiB",
                kMaxTreeBytes >> 20);
  }
  used_bytes_ += count * size;
}

void AllocationLimit::charge_for_string(uint32_t length) {
  if (length > file_size_) {
    throw Hdf5Error(
        fmt::format("a string declares {} bytes, and the limit is the file size, {} bytes", length,
                    file_size_));
  }
  charge(length, 1);
}

std::optional<Node> read_value(hid_t type, hid_t space, const Transfer& read,
                               AllocationLimit& allocation_limit) {
  const std::optional<Dims> shape = get_shape(space);
  if (!shape) return Node{};
  TensorInfo elements;
  elements.shape = *shape;
  if (!is_valid_shape(elements)) throw Hdf5Error("a value has an impossible shape");
  if (get_api().H5Tis_variable_str(type) > 0)
    return read_strings(type, *shape, read, allocation_limit);
  const std::optional<Node> descriptor = to_numpy_descriptor(type);
  if (!descriptor) return std::nullopt;
  const auto size = static_cast<int64_t>(get_api().H5Tget_size(type));
  allocation_limit.charge(count_elements(*shape), size);
  Node bytes{Kind::kBytes, 0, std::string(count_elements(*shape) * size, '\0')};
  if (!bytes.text.empty()) check(read(type, bytes.text.data()));

  const std::string& code = descriptor->text;
  if (shape->empty() && (code == "<i8" || code == "<f8" || code == "|b1")) {
    Node number{code == "<i8" ? Kind::kInt : code == "<f8" ? Kind::kFloat : Kind::kBool};
    std::memcpy(&number.number, bytes.text.data(), size);
    return number;
  }
  Node array = make_record_node(shape->empty() ? "numpy.scalar" : "numpy.array",
                                {*descriptor, make_shape_node(*shape)});
  array.children.push_back(std::move(bytes));
  return array;
}

Node read_attributes(hid_t object, AllocationLimit& allocation_limit) {
  std::vector<std::string> names;
  const auto append_item = [](hid_t, const char* name, const H5A_info_t*, void* list) {
    static_cast<std::vector<std::string>*>(list)->emplace_back(name);
    return 0;
  };
  check(get_api().H5Aiterate2(object, H5_INDEX_NAME, H5_ITER_INC, nullptr, append_item, &names));
  Node attributes = Node::dict();
  for (const std::string& name : names) {
    allocation_limit.charge(1, std::ssize(name) + 2 * int64_t{sizeof(Node)});
    const Handle attribute(get_api().H5Aopen(object, name.c_str(), H5P_DEFAULT));
    std::optional<Node> value = read_value(
        Handle(get_api().H5Aget_type(attribute)), Handle(get_api().H5Aget_space(attribute)),
        [&](hid_t type, void* buffer) { return get_api().H5Aread(attribute, type, buffer); },
        allocation_limit);
    if (value) attributes.add(Node::string(percent_encode(name, {})), std::move(*value));
  }
  return attributes;
}

bool write_value(const Node& value, const Write& write) {
  if (value.kind == Kind::kRecord &&
      (value.text == "numpy.array" || value.text == "numpy.scalar")) {
    return write_array(value, write);
  }
  if (value.kind == Kind::kBool || value.kind == Kind::kInt || value.kind == Kind::kFloat) {
    size_t size = 0;
    const char* code = value.kind == Kind::kBool ? "|b1" : value.kind == Kind::kInt ? "<i8" : "<f8";
    write(parse_numpy_descriptor(code, size).value(), make_dataspace({}), &value.number);
    return true;
  }
  const bool is_list = value.kind == Kind::kList && value.text.empty();
  std::vector<const char*> texts;
  for (const Node& item : is_list ? std::span(value.children) : std::span(&value, 1)) {
    if (!is_text(item)) return false;
    texts.push_back(item.text.c_str());
  }
  const Dims shape = is_list ? Dims{std::ssize(texts)} : Dims{};
  texts.push_back(nullptr);  // The library rejects the null address of an empty vector.
  write(make_string_type(H5T_VARIABLE), make_dataspace(shape), texts.data());
  return true;
}

// Python loads this as an Opaque, because the pickled class does not exist.
Node make_unreadable_placeholder() {
  const Node pickle{Kind::kBytes, 0, "\200\004chdf5\nUnreadableDataset\n."};
  return make_record_node(tag::kPickle,
                          {Node::string("hdf5.UnreadableDataset"), pickle, Node::list()});
}

}  // namespace ckpt::hdf5
