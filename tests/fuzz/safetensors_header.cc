// A safetensors file, including its tree metadata. If it opens, all tensors are read.
#include "checkpoint/convert/edited_source.h"
#include "formats/safetensors/safetensors.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace ckpt;
  static const PathProbe kMissingPath(get_default_storage(), "/nowhere");
  const auto bytes = std::make_shared<std::string>(reinterpret_cast<const char*>(data), size);
  PathProbe probe = kMissingPath;
  probe.file = make_memory_file(bytes);
  probe.size = std::ssize(*bytes);
  probe.head = bytes->substr(0, PathProbe::kHeadBytes);
  const Format format = safetensors_format();
  try {
    if (!format.detect(probe)) return 0;
    const std::unique_ptr<Source> source = format.open(probe);
    EditedSource edited(*source, {});
    for (TensorId id = 0; id < edited.tensor_count(); ++id) {
      const TensorInfo& info = edited.tensor(id);
      if (info.bytes() == 0) continue;
      std::vector<std::byte> into(info.bytes());
      const Read read{
          id, View::make_dense(into.data(), Box::from_shape(info.shape), info.dtype.size), {}};
      edited.read({&read, 1}, {});
    }
  } catch (const Error&) {  // Rejecting the input is correct.
  }
  return 0;
}
