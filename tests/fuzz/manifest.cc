// The native format's decoders: a manifest, an index page and a compressed block.
#include "planning/index/manifest.h"

#include <string>
#include <vector>

#include "ckpt/base/error.h"
#include "codec/planes.h"
#include "planning/index/page.h"

namespace {

using namespace ckpt;

// Adds the header and digest that decode_manifest() verifies.
std::string add_frame(std::string_view body) {
  std::string bytes = encode_manifest({}).substr(0, 16).append(body);
  const Digest sum = compute_digest(bytes);
  return bytes.append(reinterpret_cast<const char*>(&sum), sizeof sum);
}

void read_manifest(const std::string& bytes) {
  const Manifest manifest = decode_manifest(add_frame(bytes));
  for (TensorId id = 0; id < std::ssize(manifest.tensors); ++id) {
    if (count_placements(manifest.layout(id)) > 4096) continue;
    find_intersecting(manifest.layout(id), Box::from_shape(manifest.tensors[id].shape));
  }
}

void read_page(const std::string& bytes) {
  Manifest manifest;
  manifest.tensors.assign(8, {{"float32", 4}, {600, 600}, {Device::host()}});
  manifest.parts.push_back({make_part_name(0, 0), 1 << 30});
  decode_page(bytes, manifest);
}

void read_block(const std::string& bytes) {
  std::vector<std::byte> block(4096), scratch(4096);
  for (const int size : {1, 2, 4, 8, 16}) {
    decompress_planes(std::as_bytes(std::span(bytes)), size, block, scratch.data());
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string bytes(reinterpret_cast<const char*>(data), size);
  for (const auto read : {read_manifest, read_page, read_block}) {
    try {
      read(bytes);
    } catch (const Error&) {
    }
  }
  // The seeds are complete manifest files.
  try {
    if (size > 32) read_manifest(bytes.substr(16, size - 32));
  } catch (const Error&) {
  }
  return 0;
}
