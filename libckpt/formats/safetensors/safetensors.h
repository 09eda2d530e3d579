#pragma once

#include "formats/file_source.h"
#include "formats/format.h"

namespace ckpt {

/// The names of a directory output: a single file, or the index of several shards.
inline constexpr std::string_view kSafetensorsFileName = "model.safetensors";
inline constexpr std::string_view kSafetensorsIndexName = "model.safetensors.index.json";

/// The reference implementation's header size limit. It also applies to an index.
inline constexpr int64_t kMaxHeaderBytes = 100'000'000;
inline constexpr int kMaxHeaderDepth = 16;

/// The attribute of the root dict that holds the file's `__metadata__`, a dict of strings.
inline constexpr std::string_view kMetadataAttribute = "safetensors";

/// A single safetensors file.
Format safetensors_format();

/// The JSON index that maps each tensor to its shard file. The shards may have any format.
Format index_format();

/// A directory with one model's weights, in the layout of the Hugging Face libraries.
Format model_directory_format();

/// A directory that DCP's HuggingFaceStorageWriter wrote with save_distributed=True: one or more
/// files for each rank, which hold that rank's shards of the tensors.
Format rank_shards_format();

/// Whether Hugging Face libraries load a model's weights or index from a file of this name.
bool is_standard_model_name(std::string_view name);

/// Whether the directory has one of the file names that Hugging Face libraries load.
bool has_standard_model_file(const PathProbe& directory);

/// The validated header of one file.
struct SafetensorsHeader {
  struct Entry {
    std::string name;
    TensorInfo info;
    BlobId blob = -1;
    Dims offset{};  ///< Within the full tensor, if DCP's metadata gives one. Otherwise zeros.
  };

  std::vector<Entry> entries;
  Node metadata = Node::dict();  ///< Without the offsets.
  bool has_offsets = false;
};

/// Adds the entries' blobs to `blobs`.
SafetensorsHeader read_safetensors_header(Blobs& blobs, FileId file);

/// Whether `name` is like "shard-00001-model-00001-of-00001.safetensors".
bool is_rank_shard_name(std::string_view name);

/// The tensors of one or more files, keyed by their stored names.
struct FlatTensors {
  Node tree = Node::dict();
  Node metadata = Node::dict();
};

/// Checks the header of one of the source's files, and adds its tensors to the source. Throws
/// kInvalid if the file holds only one rank's shards.
FlatTensors read_safetensors(FileSource& source, FileId file);

/// Finishes `source` with the tree from the metadata if that matches the tensors, and otherwise
/// with `flat.tree`.
void finish_safetensors(FileSource& source, FlatTensors flat);

/// The files of an output, laid out before any tensor is read.
struct SafetensorsLayout {
  struct File {
    std::string name;    ///< Empty for a single-file output.
    std::string header;  ///< The bytes before the first tensor.
    int64_t data_bytes = 0;
    std::vector<std::pair<TensorId, std::string>> tensors{};  ///< With their names, in file order.
    int writer = 0;
  };

  std::vector<File> files;  ///< In ascending order of `writer`.
  std::string index;        ///< The JSON text. If empty, the only file commits the transaction.
};

/// Splits a directory output so that `writer_count` writers have nearly equal byte counts. Reads
/// from `source` only the buffers that differ by rank.
SafetensorsLayout plan_safetensors(Source& source, const WriteTransaction& output,
                                   const FormatOptions& options, int writer_count);

void write_safetensors(Source& source, WriteTransaction& output, const FormatOptions& options);

struct SafetensorsType {
  std::string_view code;
  std::string_view dtype;
};

std::span<const SafetensorsType> get_safetensors_types();

/// The 4-bit type. Its shapes count nibbles, whereas PyTorch's count bytes.
inline constexpr std::string_view kPackedCode = "F4";

}  // namespace ckpt
