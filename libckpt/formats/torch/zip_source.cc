#include <algorithm>
#include <charconv>

#include "formats/torch/decoder.h"
#include "formats/torch/retag.h"
#include "formats/torch/sidecar.h"
#include "formats/torch/torch_source.h"
#include "formats/zip/zip_reader.h"

namespace ckpt::torch_format {
namespace {

// Freezing a module moves its weights into the constants of its code.
void add_constants(Node& tree, TorchSource& source, ZipReader& zip,
                   AllocationLimit& allocation_limit) {
  Graph graph;
  const Values& constants = read_pickle(zip.read("constants.pkl"), graph, allocation_limit)->items;
  Decoder decoder(source, allocation_limit, zip.storages("constants/"));
  for (size_t i = 0; i < constants.size(); ++i) {
    const std::string name = fmt::format("CONSTANTS.c{}", i);
    Node node = decoder.decode(*constants[i], name);
    if (!is_plain(node)) tree.add(Node::string(name), std::move(node));
  }
}

void read_content(TorchSource& source, ZipReader& zip) {
  AllocationLimit allocation_limit;
  const Storages storages = zip.storages("data/");
  std::string pickle = zip.read("data.pkl");
  for (size_t i = 0; i < zip.entries().size(); ++i)
    zip.get_entry_blob(i);  // verify() checks every blob.
  if (const std::string sidecar = make_sidecar_name(pickle) + ".pkl"; zip.contains(sidecar)) {
    return read_sidecar(source, allocation_limit, storages, zip.read(sidecar));
  }
  Graph graph;
  const Value& root = *read_pickle(std::move(pickle), graph, allocation_limit);
  Decoder decoder(source, allocation_limit, storages);
  const bool is_script = source.info().format == "libtorch";
  Node tree =
      is_script ? decode_script_module(root, decoder, allocation_limit) : decoder.decode(root);
  if (is_script && is_plain(tree)) add_constants(tree, source, zip, allocation_limit);
  allocation_limit.charge_for_names(tree);
  source.finish(std::move(tree));
}

class ZipSource final : public TorchSource {
 public:
  ZipSource(const PathProbe& probe, ZipReader zip)
      : TorchSource(probe, zip.contains("constants.pkl") ? "libtorch" : "torch"),
        zip_(std::move(zip)) {
    zip_.attach(blobs());
    read_content(*this, zip_);
  }

  void retag(const Retags& retags, WriteTransaction& output,
             const ProgressCallback& on_progress) override {
    // PyTorch may compute record offsets from this alignment instead of reading them.
    const std::string text =
        zip_.contains(".storage_alignment") ? zip_.read(".storage_alignment") : "";
    uint16_t alignment = 0;
    std::from_chars(text.data(), text.data() + text.size(), alignment);
    ZipWriter writer(*this, alignment > 0 ? alignment : ZipWriter::kAlignment);
    retag_archive(zip_, blobs(), StorageDeviceMap(*this, retags), writer);
    writer.write(*output.create_index_file(), on_progress);
  }

 private:
  ZipReader zip_;
};

}  // namespace

std::unique_ptr<TorchSource> open_zip(const PathProbe& probe) {
  return with_path_context(probe.path, [&]() -> std::unique_ptr<TorchSource> {
    ZipReader zip(probe.file, {0, 0, probe.size});
    if (!zip.contains("data.pkl")) {
      if (is_exported_program(zip)) return open_exported_program(probe, std::move(zip));
      const auto is_old = [](const auto& entry) { return entry.name.ends_with("/model.json"); };
      if (std::ranges::none_of(zip.entries(), is_old)) throw_unknown_file(probe);
      throw_parse_error(ErrorCode::kInvalid,
                        "is a script module from before PyTorch 1.3, which is not supported");
    }
    return std::make_unique<ZipSource>(probe, std::move(zip));
  });
}

}  // namespace ckpt::torch_format
