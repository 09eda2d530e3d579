// DCP stores no device for tensor items. Only tensors inside non-tensor items have tags.
#include "base/strings.h"
#include "formats/dcp/dcp_source.h"
#include "formats/torch/retag.h"
#include "formats/torch/writers.h"

namespace ckpt::torch_format {

void DcpSource::retag(const Retags& retags, WriteTransaction& output,
                      const ProgressCallback& on_progress) {
  if (has_sidecar_) {
    for (const auto& [id, device] : retags) edit_tensor(id).devices = {device};
    return write_dcp(*this, output, {.on_progress = on_progress, .ranks = count_ranks()});
  }
  for (const auto& [id, item] : items_by_id_) {
    if (!retags.contains(id) || !retags.at(id).is_gpu()) continue;
    throw_error(
        ErrorCode::kInvalid,
        "cannot tag {} with {}: DCP stores no devices, and loads into existing tensors on their "
        "devices.",
        quote_string(item->name), retags.at(id).name());
  }
  const StorageDeviceMap tags(*this, retags);
  const auto create = [&](const std::string& name) {
    if (!output.is_name_in_use(name)) return output.create_file(name);
    throw_error(ErrorCode::kInvalid, "{} already contains {}. Remap to a new directory.",
                quote_string(output.path().native()), quote_string(name));
  };

  std::map<std::pair<std::string, int64_t>, DcpStorageInfo> moved;
  std::map<std::string, std::string> renamed;
  ZipWriter values(*this);
  const std::string values_file =
      make_unique_dcp_name(output, fmt::format("__0_{}.distcp", info().id));
  for (const auto& [location, zip] : values_) {
    if (!zip || retags.empty()) continue;
    if (location.first == kLightningMetadataFile) {
      ZipWriter extras(*this);
      retag_archive(*zip, blobs(), tags, extras);
      extras.write(*create(renamed[kLightningMetadataFile] = kLightningMetadataFile), on_progress);
      continue;
    }
    const int64_t offset = values.size();
    retag_archive(*zip, blobs(), tags, values);
    moved[location] = {values_file, offset, values.size() - offset};
  }
  if (!moved.empty()) values.write(*output.create_file(values_file), on_progress);

  std::map<std::string, FileId> files = files_;
  for (const std::string& name : directory_.names) {
    if (name == kDcpIndexName || files.contains(name)) continue;
    if (directory_.storage.get_file_type(directory_.path / name) != FileType::kFile) continue;
    files[name] = blobs().add_file(directory_.path / name);
  }
  for (const auto& [name, id] : files) {
    if (renamed.contains(name)) continue;
    const bool is_data = files_.contains(name) && name != kLightningMetadataFile;
    const int64_t size = blobs().file_size(id);
    FilePlan plan;
    plan.add_produced(size, make_blob_producer(blobs(), blobs().add({id, 0, size, name})));
    renamed[name] = is_data ? make_unique_dcp_name(output, name) : name;
    plan.write(*create(renamed[name]), *this, on_progress);
  }
  const std::string index = relocate_dcp_items(blobs().read_all(0), [&](DcpStorageInfo& location) {
    const auto iterator = moved.find({location.file, location.offset});
    if (iterator != moved.end()) {
      location = iterator->second;
    } else if (renamed.contains(location.file)) {
      location.file = renamed[location.file];
    }
  });
  write_and_close(*output.create_index_file(std::string(kDcpIndexName)), index);
}

}  // namespace ckpt::torch_format
