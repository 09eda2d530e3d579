// Decodes one pickle as a saved object, a script module and a sidecar, and encodes each result.
#include "formats/torch/decoder.h"
#include "formats/torch/retag.h"
#include "formats/torch/sidecar.h"
#include "formats/torch/writers.h"
#include "fuzz_support.h"

namespace ckpt::torch_format {
namespace {

enum class DecodeMode { kObject, kScript, kSidecar };

class PickleSource final : public TorchSource {
 public:
  PickleSource(const PathProbe& storage, const std::string& pickle, DecodeMode mode)
      : TorchSource(storage, "torch"), blob_(blobs().add({0, 0, storage.size})) {
    AllocationLimit allocation_limit;
    allocation_limit.charge(AllocationLimit::kBaseBytes -
                            (1 << 20));  // Reaching the real limit takes too long.
    if (mode == DecodeMode::kSidecar) {
      read_sidecar(*this, allocation_limit, {make_storage_lookup()}, pickle);
      return;
    }
    Graph graph;
    const Value& root = *read_pickle(pickle, graph, allocation_limit);
    Decoder decoder(*this, allocation_limit, {make_storage_lookup()});
    Node tree = mode == DecodeMode::kScript ? decode_script_module(root, decoder, allocation_limit)
                                            : decoder.decode(root);
    allocation_limit.charge_for_names(tree);
    finish(std::move(tree));
  }

  void retag(const Retags& /*retags*/, WriteTransaction& /*output*/,
             const ProgressCallback& /*on_progress*/) override {}

  [[nodiscard]] std::function<BlobId(const std::string&)> make_storage_lookup() const {
    return [this](const std::string& /*key*/) { return blob_; };
  }

 private:
  BlobId blob_;
};

void decode_and_encode(const std::string& pickle, DecodeMode mode) {
  const std::vector<uint8_t> storage(1024);
  PickleSource source(fuzz::make_memory_probe(storage.data(), storage.size()), pickle, mode);
  if (!fuzz::load(source)) return;
  StorageTable storages;
  write_sidecar(source, storages.keys());
  Encoder encoder(source, storages.keys(), pickle::Dialect::kTorch, pickle.size() % 2 == 0);
  encoder.write(*encoder.encode(make_upstream_tree(source), ""));
  pickle::Input input(pickle);
  retag_pickle(input, StorageDeviceMap(source, remap_devices(source, {{"*", "cuda:1"}})),
               source.make_storage_lookup());
}

}  // namespace
}  // namespace ckpt::torch_format

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using ckpt::torch_format::DecodeMode;
  const std::string pickle(reinterpret_cast<const char*>(data), size);
  for (const DecodeMode mode : {DecodeMode::kObject, DecodeMode::kScript, DecodeMode::kSidecar}) {
    ckpt::fuzz::run_ignoring_errors([&] { decode_and_encode(pickle, mode); });
  }
  return 0;
}
