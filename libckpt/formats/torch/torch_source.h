// The sources of the formats that are based on pickle, and the functions that detect and open them.
#pragma once

#include <memory>
#include <unordered_map>

#include "formats/file_source.h"
#include "formats/zip/zip_reader.h"

namespace ckpt::torch_format {

/// A checkpoint whose tensors are described by pickles.
class TorchSource : public FileSource {
 public:
  using FileSource::FileSource;

  /// Writes a copy in the same format that differs only in its device tags.
  virtual void retag(const Retags& retags, WriteTransaction& output,
                     const ProgressCallback& on_progress) = 0;

  /// The blob of each tensor that is a view of a storage.
  std::unordered_map<TensorId, BlobId> storages;
};

/// Opens a file with whichever of open_zip(), open_legacy() and open_tar() applies.
std::unique_ptr<TorchSource> open_file(const PathProbe& probe);

/// Opens a torch.save zip, a LibTorch archive or a TorchScript file.
std::unique_ptr<TorchSource> open_zip(const PathProbe& probe);

/// The torch.save format before PyTorch 1.6: pickles followed by the storages.
bool is_legacy(const PathProbe& probe);
std::unique_ptr<TorchSource> open_legacy(const PathProbe& probe);

/// The earliest torch.save format: a tar archive.
bool is_tar(const PathProbe& probe);
std::unique_ptr<TorchSource> open_tar(const PathProbe& probe);

/// The .pt2 archives of torch.export.save. The source's tree is the program's state dict or, for
/// several programs, a dict of state dicts by name. Throws pickle::ParseError.
bool is_exported_program(const ZipReader& zip);
std::unique_ptr<TorchSource> open_exported_program(const PathProbe& probe, ZipReader zip);

bool is_dcp(const PathProbe& probe);
std::unique_ptr<TorchSource> open_dcp(const PathProbe& probe);
std::vector<std::string> list_dcp_files(const PathProbe& probe);

}  // namespace ckpt::torch_format
