// The tar members `storages` and `tensors` list the storages and tensors, and `pickle` refers to
// them by number. The reader rewrites them as the calls that later formats use, and then runs the
// Decoder.
#include <charconv>
#include <map>

#include "formats/pickle/reader.h"
#include "formats/torch/decoder.h"
#include "formats/torch/torch_source.h"
#include "formats/torch/writers.h"

namespace ckpt::torch_format {
namespace {

constexpr int64_t kTarBlockBytes = 512;

struct Member {
  int64_t offset = 0;
  int64_t size = 0;
};

std::map<std::string, Member> list_members(const PathProbe& probe) {
  constexpr int kMaxHeaders = 16;  // Four members, each with an extended header.
  std::map<std::string, Member> members;
  int64_t at = 0;
  for (int count = 0; count < kMaxHeaders; ++count) {
    const std::string header = read_bytes(*probe.file, at, kTarBlockBytes);
    if (std::ssize(header) < kTarBlockBytes) break;
    uint64_t size = 0;
    if (std::from_chars(&header[124], &header[136], size, 8).ec != std::errc()) break;
    if (header[156] == '0')
      members[header.c_str()] = {at + kTarBlockBytes, static_cast<int64_t>(size)};
    at += kTarBlockBytes +
          (static_cast<int64_t>(size) + kTarBlockBytes - 1) / kTarBlockBytes * kTarBlockBytes;
  }
  return members;
}

class TarReader {
 public:
  TarReader(const PathProbe& probe, TorchSource& source)
      : probe_(probe), source_(source), members_(list_members(probe)) {}

  void read_archive() {
    read_storages();
    read_tensors();
    seek_to_member("pickle");
    const size_t first = graph_.size();
    const Value& root = read_next_pickle();
    for (size_t i = first, end = graph_.size(); i < end; ++i) resolve(graph_[i]);
    normalize_legacy_objects(graph_);
    const auto find = [&](const std::string& key) {
      require(blobs_.contains(key), "invalid list of storages");
      return blobs_.at(key);
    };
    Node tree = Decoder(source_, allocation_limit_, {find}).decode(root);
    allocation_limit_.charge_for_names(tree);
    source_.finish(std::move(tree));
  }

 private:
  void seek_to_member(const std::string& name) {
    const auto iterator = members_.find(name);
    if (iterator == members_.end())
      throw_parse_error(ErrorCode::kDamaged, "is truncated: the tar member {} is missing", name);
    offset_ = iterator->second.offset;
    end_ = offset_ + iterator->second.size;
  }

  const Value& read_next_pickle() {
    pickle::Input input(*probe_.file, offset_, end_ - offset_);
    const Value* value = pickle::read(input, graph_);
    offset_ += static_cast<int64_t>(input.position());
    allocation_limit_.add_allowance(input.position());
    return *value;
  }

  const Values& read_next_entry() {
    const Values& entry = read_next_pickle().items;
    require(entry.size() == 3, "invalid list of storages or tensors");
    return entry;
  }

  Values read_integers(int64_t count) {
    pickle::Input input(*probe_.file, offset_, std::min(end_ - offset_, 8 * count));
    Values numbers;
    for (int64_t i = 0; i < count; ++i, offset_ += 8) {
      numbers.push_back(graph_.add_integer(static_cast<int64_t>(input.read_integer(8))));
    }
    return numbers;
  }

  Value* get_object(int64_t key, ValueKind kind) {
    const auto iterator = objects_.find(key);
    require(
        iterator != objects_.end() && (kind == ValueKind::kNone || iterator->second->kind == kind),
        "a persistent id is unknown");
    return iterator->second;
  }

  void read_storages() {
    seek_to_member("storages");
    for (int64_t count = read_next_pickle().number; count > 0; --count) {
      const Values& entry = read_next_entry();
      Value* id = graph_.add_tuple(
          {graph_.add_string("storage"), entry[2], entry[0], entry[1], read_integers(1)[0]});
      const PickledStorage storage =
          as_storage(*(objects_[entry[0]->number] = graph_.add(ValueKind::kPersistent, {id})));
      blobs_[storage.key] =
          source_.blobs().add({0, offset_, storage.size, "storage " + storage.key});
      offset_ += storage.size;
      require(offset_ <= end_, "invalid storage size");
    }
    for (const Value* view : read_next_pickle().items) {
      const Values& parts = view->items;
      require(parts.size() == 4, "invalid storage view");
      Values id = get_object(parts[1]->number, ValueKind::kPersistent)->items[0]->items;
      id.resize(5);
      id.push_back(graph_.add_tuple({parts[0], parts[2], parts[3]}));
      objects_[parts[0]->number] = graph_.add(ValueKind::kPersistent, {graph_.add_tuple(id)});
    }
  }

  void read_tensors() {
    seek_to_member("tensors");
    Value* rebuild = graph_.add_global("torch._utils", "_rebuild_tensor");
    for (int64_t count = read_next_pickle().number; count > 0; --count) {
      const Values& entry = read_next_entry();
      const auto dimensions = static_cast<uint32_t>(read_integers(1)[0]->number);
      require(dimensions <= kMaxDimensions, "invalid tensor shape");
      Value* shape = graph_.add_tuple(read_integers(dimensions));
      Value* strides = graph_.add_tuple(read_integers(dimensions));
      if (dimensions == 0) {  // This format predates scalars: zero dimensions mean an empty tensor.
        shape = strides = graph_.add_tuple({graph_.add_integer(0)});
      }
      Value* storage = get_object(entry[1]->number, ValueKind::kPersistent);
      objects_[entry[0]->number] =
          graph_.add_call(rebuild, {storage, read_integers(1)[0], shape, strides});
    }
  }

  void resolve(Value& value) {
    if (value.kind != ValueKind::kPersistent) return;
    const Value& id = *value.items[0];
    if (!id.items.empty()) {  // A module's class, with its source.
      require(id.items[0]->kind == ValueKind::kGlobal, "a persistent id is unknown");
      value = {ValueKind::kGlobal, id.items[0]->number, id.items[0]->text};
      return;
    }
    int64_t key = id.number;
    std::from_chars(id.text.data(), id.text.data() + std::min<size_t>(id.text.size(), 20), key);
    const Value& target = *get_object(key, ValueKind::kNone);
    value = {target.kind,
             0,
             {},
             target.items,
             target.call ? std::make_unique<pickle::Call>(*target.call) : nullptr};
  }

  const PathProbe& probe_;
  TorchSource& source_;
  std::map<std::string, Member> members_;
  int64_t offset_ = 0;
  int64_t end_ = 0;
  Graph graph_;
  AllocationLimit allocation_limit_;
  std::map<int64_t, Value*> objects_;
  std::map<std::string, BlobId> blobs_;
};

class TarSource final : public TorchSource {
 public:
  using TorchSource::TorchSource;

  // The tar format is obsolete, so the copy is a zip file.
  void retag(const Retags& retags, WriteTransaction& output,
             const ProgressCallback& on_progress) override {
    for (const auto& [id, device] : retags) edit_tensor(id).devices = {device};
    write_torch(*this, output, {.on_progress = on_progress});
  }
};

}  // namespace

bool is_tar(const PathProbe& probe) {
  return probe.head.find("ustar", 257) == 257 && list_members(probe).contains("sys_info");
}

std::unique_ptr<TorchSource> open_tar(const PathProbe& probe) {
  auto source = std::make_unique<TarSource>(probe, "torch", /*version=*/0);
  with_path_context(probe.path, [&] { TarReader(probe, *source).read_archive(); });
  return source;
}

}  // namespace ckpt::torch_format
