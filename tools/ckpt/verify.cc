#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "ckpt/formats/open.h"
#include "commands.h"
#include "output.h"
#include "progress.h"

namespace ckpt::cli {

int run_verify(const Arguments& arguments) {
  const std::unique_ptr<Source> source = open(arguments.path);
  const SourceInfo& info = source->info();
  const std::vector<Error> corruptions =
      source->verify(Progress("checking " + format_size(info.stored_bytes)).on_progress());
  const bool has_checksums = source->has_checksums();

  if (arguments.json) {
    Json errors = Json::array();
    for (const Error& error : corruptions) errors.push_back(error.what());
    print_json({{"ok", corruptions.empty()},
                {"path", info.path},
                {"files", info.files},
                {"stored_bytes", info.stored_bytes},
                {"checksums", has_checksums},
                {"errors", errors}});
  } else if (corruptions.empty()) {
    fmt::print("{}: OK, {} in {}{}\n", escape_string(info.path), format_size(info.stored_bytes),
               pluralize(info.files, "file"),
               has_checksums
                   ? ""
                   : ". It is complete and readable, but has no checksums over its tensors.");
  } else {
    for (const Error& error : corruptions) fmt::print("{}\n", error.what());
    fmt::print("{}: CORRUPT, {}\n", escape_string(info.path),
               pluralize(std::ssize(corruptions), "error"));
  }
  return corruptions.empty() ? kExitSuccess : kExitCheckFailed;
}

}  // namespace ckpt::cli
