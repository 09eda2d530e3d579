#include "formats/torch/retag.h"

#include <set>

#include "formats/pickle/opcodes.h"
#include "formats/pickle/reader.h"
#include "formats/pickle/writer.h"
#include "formats/torch/sidecar.h"
#include "state/names.h"

namespace ckpt::torch_format {
namespace {

// Maps the offset of an opcode to the bytes that replace it.
using Edits = std::map<size_t, std::string>;

// A wrapper tensor subclass has its device among the arguments of its rebuild call.
void retag_wrapper(const Value& value, const pickle::Trace& trace, const StorageDeviceMap& tags,
                   Edits& edits, std::set<const Value*>& changed) {
  constexpr size_t kDevice = 6;
  const Values& arguments = get_arguments(value);
  if (value.callee() != "torch._utils._rebuild_wrapper_subclass" || arguments.size() <= kDevice ||
      arguments[kDevice]->callee() != "torch.device") {
    return;
  }
  const Value& parts = *arguments[kDevice]->call->arguments;
  if (parts.items.empty() || parts.items[0]->kind != ValueKind::kString) return;
  const bool has_index = parts.items.size() > 1;
  const auto index = static_cast<uint8_t>(has_index ? parts.items[1]->number : 0);
  const auto device =
      tags.get_new_device({}, parts.items[0]->text == "cuda" ? Device{index} : Device::host());
  if (!device) return;
  const std::vector<size_t>& positions = trace.item_positions.at(&parts);
  changed.insert(parts.items[0]);
  edits[positions[0]] =
      pickle::encode_string(has_index && device->is_gpu() ? "cuda" : device->name());
  if (!has_index) return;
  edits[positions[1]] = device->is_gpu()
                            ? std::string{pickle::kBinInt1, static_cast<char>(device->index)}
                            : std::string{pickle::kNone};
}

}  // namespace

StorageDeviceMap::StorageDeviceMap(TorchSource& source, const Retags& retags) {
  std::map<BlobId, NamedTensor> users;
  for (const NamedTensor& tensor : list_tensors(source)) {
    const auto storage = source.storages.find(tensor.id);
    if (storage == source.storages.end()) continue;
    const Device saved = source.tensor(tensor.id).device();
    const auto iterator = retags.find(tensor.id);
    const auto device = iterator != retags.end() ? std::optional(iterator->second) : std::nullopt;
    const auto [first, is_new] = by_storage_.try_emplace(storage->second, device);
    if (is_new) users.emplace(storage->second, tensor);
    if (first->second.value_or(saved) != device.value_or(saved)) {
      throw_error(
          ErrorCode::kInvalid,
          "{} and {} share a storage, which has one device. Map both to the same device, or "
          "convert the file first, which gives each tensor its own storage.",
          format_entry_name(users.at(storage->second).name), format_entry_name(tensor.name));
    }
    if (source.tensor(tensor.id).role == Role::kHostOnly) continue;
    std::optional<Device>& common = by_device_.try_emplace(saved, device).first->second;
    if (common != device) common.reset();
  }
}

std::optional<Device> StorageDeviceMap::get_new_device(std::optional<BlobId> storage,
                                                       Device saved) const {
  if (storage && by_storage_.contains(*storage)) return by_storage_.at(*storage);
  return by_device_.contains(saved) ? by_device_.at(saved) : std::nullopt;
}

std::string retag_pickle(pickle::Input& input, const StorageDeviceMap& tags,
                         const std::function<BlobId(const std::string& key)>& find) {
  constexpr size_t kLocation = 3;
  Graph graph;
  pickle::Trace trace;
  size_t copied_bytes = input.position();
  pickle::read(input, graph, &trace);
  Edits edits;
  std::set<const Value*> changed;
  for (size_t i = 0; i < graph.size(); ++i) {
    retag_wrapper(graph[i], trace, tags, edits, changed);
    if (graph[i].kind != ValueKind::kPersistent || !is_storage_id(*graph[i].items[0])) continue;
    const Value& id = *graph[i].items[0];
    const PickledStorage storage = as_storage(graph[i]);
    const std::optional<Device> device = tags.get_new_device(find(storage.key), storage.device);
    if (!device || id.items[kLocation]->text == device->name()) continue;
    edits[trace.item_positions.at(&id)[kLocation]] = pickle::encode_string(device->name());
    changed.insert(id.items[kLocation]);
  }
  const std::string_view bytes = input.consumed();
  if (edits.empty()) return std::string(bytes.substr(copied_bytes));
  std::string result;
  for (const pickle::Trace::Step& step : trace.steps) {
    const auto edit = edits.find(step.begin);
    if (step.value != nullptr && edit == edits.end() && !changed.contains(step.value)) continue;
    result += bytes.substr(copied_bytes, step.begin - copied_bytes);
    copied_bytes = step.end;
    // FRAME opcodes are dropped, because their sizes are no longer valid. The memo may now hold the
    // new tag, so every other use of the old string is written as a literal.
    if (edit != edits.end()) {
      result += edit->second;
    } else if (step.value != nullptr) {
      result += pickle::encode_string(step.value->text);
    }
  }
  return result.append(bytes.substr(copied_bytes));
}

FilePlan::Producer make_blob_producer(Blobs& blobs, BlobId id) {
  return [&blobs, id](int64_t offset, std::span<std::byte> into) {
    blobs.read(id, offset, into, blobs[id].name);
  };
}

void retag_archive(ZipReader& from, Blobs& blobs, const StorageDeviceMap& tags, ZipWriter& to) {
  std::map<std::string, std::pair<std::string, std::string>> replaced;  // New names and bytes.
  const auto retag = [&](const std::string& record, const std::string& directory,
                         const std::string& name) {
    if (!from.contains(record)) return;
    pickle::Input input(from.read(record));
    const auto find = [&](const std::string& key) { return from.blob(directory + key); };
    replaced[from.directory() + record] = {from.directory() + name,
                                           retag_pickle(input, tags, find)};
  };
  for (const std::string stem : {"data", "constants", "traced_inputs"}) {
    retag(stem + ".pkl", stem + '/', stem + ".pkl");
  }
  retag(make_sidecar_name(from.read("data.pkl")) + ".pkl", "data/",
        make_sidecar_name(replaced.at(from.directory() + "data.pkl").second) + ".pkl");
  for (size_t i = 0; i < from.entries().size(); ++i) {
    const ZipEntry& entry = from.entries()[i];
    if (auto iterator = replaced.extract(entry.name)) {
      to.add_bytes(std::move(iterator.mapped().first), std::move(iterator.mapped().second));
    } else {
      to.add_produced(entry.name, entry.blob.size,
                      make_blob_producer(blobs, from.get_entry_blob(i)));
    }
  }
  to.end_archive();
}

}  // namespace ckpt::torch_format
