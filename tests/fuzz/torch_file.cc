// A complete torch.save file: the zip, legacy and tar layouts.
#include "formats/torch/torch_source.h"
#include "fuzz_support.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace ckpt::torch_format;
  return ckpt::fuzz::run_ignoring_errors([&] {
    const ckpt::PathProbe probe = ckpt::fuzz::make_memory_probe(data, size);
    const std::unique_ptr<ckpt::Source> source = open_file(probe);
    ckpt::fuzz::load(*source);
    source->verify({});
  });
}
