// FlatBuffers serialization that the manifest, the pages and the messages between ranks share.
#pragma once

#include <format_generated.h>

#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "ckpt/state/state.h"
#include "planning/index/manifest.h"

namespace ckpt {

using Builder = flatbuffers::FlatBufferBuilder;
template <class Table>
using Tables = flatbuffers::Vector<flatbuffers::Offset<Table>>;

[[noreturn]] void throw_malformed(std::string_view what);

/// Throws kDamaged unless `condition` holds.
inline void require_valid(bool condition, std::string_view what) {
  if (!condition) throw_malformed(what);
}

/// `bytes` must be aligned to 8.
template <class Root>
const Root& get_verified_root(std::string_view bytes) {
  require_valid(bytes.size() < FLATBUFFERS_MAX_BUFFER_SIZE, "size");
  flatbuffers::Verifier verifier(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size(),
                                 /*max_depth=*/8, /*max_tables=*/bytes.size());
  require_valid(verifier.VerifyBuffer<Root>(nullptr), "structure");
  return *flatbuffers::GetRoot<Root>(bytes.data());
}

template <class Root>
std::string finish_buffer(Builder& builder, flatbuffers::Offset<Root> root) {
  builder.Finish(root);
  return {reinterpret_cast<const char*>(builder.GetBufferPointer()), builder.GetSize()};
}

/// Writes a vector of the tables that `write` creates from `items`.
auto write_tables(Builder& builder, const auto& items, const auto& write) {
  std::vector<decltype(write(*items.begin()))> offsets;
  offsets.reserve(items.size());
  for (const auto& item : items) offsets.push_back(write(item));
  return builder.CreateVector(offsets);
}

template <class Number>
std::vector<Number> read_numbers(const flatbuffers::Vector<Number>* numbers) {
  std::vector<Number> result(numbers->size());
  // The verifier checks a vector's alignment to 4 bytes only.
  if (!result.empty()) std::memcpy(result.data(), numbers->Data(), result.size() * sizeof(Number));
  return result;
}

/// Writes `items` with one memcpy. Their type must have the layout of the schema's `Struct`.
template <class Struct, class Item>
auto write_structs(Builder& builder, std::span<const Item> items) {
  static_assert(sizeof(Struct) == sizeof(Item) && std::has_unique_object_representations_v<Item>);
  Struct* data = nullptr;
  const auto offset = builder.CreateUninitializedVectorOfStructs(items.size(), &data);
  if (!items.empty()) std::memcpy(static_cast<void*>(data), items.data(), items.size_bytes());
  return offset;
}

template <class Item, class Struct>
std::vector<Item> read_structs(const flatbuffers::Vector<const Struct*>* structs) {
  static_assert(sizeof(Struct) == sizeof(Item) && std::is_trivially_copyable_v<Item>);
  std::vector<Item> items(structs->size());
  if (!items.empty())
    std::memcpy(static_cast<void*>(items.data()), structs->Data(), items.size() * sizeof(Item));
  return items;
}

flatbuffers::Offset<fb::Tree> write_tree(Builder& builder, const Node& tree);

/// Throws kDamaged unless every tensor ID in `tree` is below `tensor_count`.
Node read_tree(const fb::Tree& tree, int64_t tensor_count);

flatbuffers::Offset<fb::Tensor> write_tensor(Builder& builder, const TensorInfo& info,
                                             uint32_t layout);
TensorInfo read_tensor(const fb::Tensor& tensor);

flatbuffers::Offset<flatbuffers::Vector<const fb::Extent*>> write_extents(
    Builder& builder, std::span<const Extent> extents);

/// Throws kDamaged unless every extent lies within its part.
std::vector<Extent> read_extents(const flatbuffers::Vector<const fb::Extent*>& extents,
                                 std::span<const int64_t> part_sizes);

}  // namespace ckpt
