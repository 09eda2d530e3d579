// Any pickle that the reader accepts must be accepted again after the writer serializes it.
#include "formats/pickle/reader.h"
#include "formats/pickle/writer.h"
#include "fuzz_support.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace ckpt::pickle;
  for (const Dialect dialect : {Dialect::kProtocol4, Dialect::kTorch}) {
    Graph graph;
    std::string written = "N.";
    ckpt::fuzz::run_ignoring_errors([&] {
      Input input(std::string(reinterpret_cast<const char*>(data), size));
      Trace trace;
      written = write(*read(input, graph, &trace), dialect, /*max_bytes=*/1 << 20);
    });
    Input again(written);
    read(again, graph);
  }
  return 0;
}
