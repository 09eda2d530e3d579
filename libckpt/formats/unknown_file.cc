// Diagnoses files that are often mistaken for checkpoints.
#include <algorithm>
#include <array>
#include <cctype>

#include "base/strings.h"
#include "base/throw_error.h"
#include "formats/blobs.h"
#include "formats/format.h"
#include "planning/index/manifest.h"

namespace ckpt {
namespace {

using namespace std::string_view_literals;

struct FileSignature {
  std::string_view prefix;
  std::string_view diagnosis;
};

constexpr std::string_view kWebPage =
    "is a web page (HTML or XML), not a checkpoint. The download probably got an error or a login "
    "page: fetch it again from the address of the raw file";

// Matched in lower case, after leading whitespace.
constexpr std::array kTextSignatures = {
    FileSignature{"version https://git-lfs",
                  "is a Git LFS pointer, not the file that it refers to. Run `git lfs pull` in its "
                  "repository"},
    FileSignature{"/annex/objects/", "is a git-annex pointer. Run `git annex get` on it"},
    FileSignature{"<!", kWebPage},
    FileSignature{"<html", kWebPage},
    FileSignature{"<head", kWebPage},
    FileSignature{"<body", kWebPage},
    FileSignature{"<?xml", kWebPage},
};

constexpr std::array kBinarySignatures = {
    FileSignature{"\x1f\x8b", "is compressed with gzip. Extract it first"},
    FileSignature{"\x28\xb5\x2f\xfd", "is compressed with zstd. Extract it first"},
    FileSignature{"\xfd\x37zXZ", "is compressed with xz. Extract it first"},
    FileSignature{"BZh", "is compressed with bzip2. Extract it first"},
    FileSignature{"PK\x03\x04", "is a zip archive, but no checkpoint. Extract it first"},
    FileSignature{"GGUF", "is a GGUF file, which libckpt does not read. Use the original weights"},
    FileSignature{"\x93NUMPY", "is a NumPy array, which libckpt does not read. Use numpy.load"},
    FileSignature{"libckpt\0"sv, "is the manifest of a checkpoint. Give the path of its directory"},
};

constexpr int64_t kMinCheckpointBytes = 16;

bool is_text(std::string_view bytes) {
  return std::ranges::all_of(bytes, [](unsigned char c) { return c >= ' ' || std::isspace(c); });
}

std::string diagnose_file(const PathProbe& probe) {
  if (is_part_name(probe.path.filename().native())) {
    return "is one part of a checkpoint. Give the path of its directory";
  }
  for (const auto& [prefix, diagnosis] : kBinarySignatures) {
    if (probe.head.starts_with(prefix)) return std::string(diagnosis);
  }
  if (probe.head.find("ustar", 257) == 257) return "is a tar archive. Extract it first";
  std::string text = probe.head;
  text.erase(0, text.find_first_not_of(" \t\r\n\xef\xbb\xbf"));
  const std::string quoted_prefix = quote_string(text.substr(0, 60));
  text = to_lower_case(text);
  for (const auto& [prefix, diagnosis] : kTextSignatures) {
    if (text.starts_with(prefix)) return std::string(diagnosis);
  }
  if (is_text(text)) {
    return fmt::format("is a text file, not a checkpoint. It starts with {}", quoted_prefix);
  }
  return "is a file in no format that libckpt reads. It reads its native format, torch.save, "
         "Lightning, DCP, safetensors, HDF5, LibTorch, TorchScript and torch.export";
}

}  // namespace

void throw_unknown_file(const PathProbe& probe) {
  const std::string quoted_path = quote_string(probe.path.native());
  if (probe.head.find_first_not_of('\0') == std::string::npos) {
    throw_error(ErrorCode::kDamaged,
                "{} {}. The save or the download that created it did not finish: repeat it.",
                quoted_path, probe.size == 0 ? "is an empty file" : "starts with only zeros");
  }
  if (probe.size < kMinCheckpointBytes && !is_text(probe.head)) {
    throw_error(ErrorCode::kDamaged, "{} is truncated after {} bytes. {}", quoted_path, probe.size,
                kDownloadHint);
  }
  throw_error(ErrorCode::kInvalid, "{} {}.", quoted_path, diagnose_file(probe));
}

}  // namespace ckpt
