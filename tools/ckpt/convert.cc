// `ckpt convert` and `ckpt remap`.
#include "ckpt/formats/convert.h"

#include <nlohmann/json.hpp>

#include "base/byte_size.h"
#include "base/strings.h"
#include "base/throw_error.h"
#include "commands.h"
#include "output.h"
#include "progress.h"

namespace ckpt::cli {
namespace {

using Pairs = std::vector<std::pair<std::string, std::string>>;

Pairs split_pairs(const std::vector<std::string>& rules, std::string_view usage) {
  Pairs pairs;
  for (const std::string& rule : rules) {
    const size_t separator = rule.rfind('=');
    if (separator == std::string::npos) {
      throw_error(ErrorCode::kInvalid, "{} has no '='. Write {}.", quote_string(rule), usage);
    }
    pairs.emplace_back(rule.substr(0, separator), rule.substr(separator + 1));
  }
  return pairs;
}

// With --json, standard output holds only the JSON object.
void print_messages(const Arguments& arguments, const std::vector<std::string>& messages) {
  for (const std::string& message : messages)
    fmt::print(arguments.json ? stderr : stdout, "{}\n", message);
}

}  // namespace

int run_convert(const Arguments& arguments) {
  ConvertOptions options{.format = arguments.to,
                         .select = arguments.select,
                         .include = arguments.filter.include,
                         .exclude = arguments.filter.exclude,
                         .rename = split_pairs(arguments.rename, "--rename OLD=NEW"),
                         .drop_tied = arguments.drop_tied,
                         .dtype = arguments.dtype,
                         .compress = arguments.compress,
                         .ranks = arguments.ranks,
                         .force = arguments.force,
                         .copy_config_files = !arguments.no_config_files};
  for (const auto& [pattern, replacement] :
       split_pairs(arguments.rename_regex, "--rename-regex PATTERN=REPLACEMENT")) {
    options.rename_regex.push_back({pattern, replacement});
  }
  if (arguments.max_shard_size)
    options.max_shard_bytes = parse_byte_size(*arguments.max_shard_size);
  std::vector<std::string> messages;
  options.log = [&](const std::string& message) { messages.push_back(message); };
  std::string format;
  {
    Progress progress("converting");
    Progress::unwind_on_signals();
    options.on_progress = progress.on_progress();
    format = ckpt::convert(arguments.path, arguments.second_path, options);
  }
  print_messages(arguments, messages);
  const std::string path = resolve_path(arguments.second_path);
  if (arguments.json) {
    print_json({{"ok", true}, {"path", path}, {"format", format}});
  } else {
    fmt::print("{}: written as {}\n", escape_string(path), format);
  }
  return kExitSuccess;
}

int run_remap(const Arguments& arguments) {
  const DeviceMap map = split_pairs(arguments.map, "--map FROM=TO, as in --map 'cuda:*=cpu'");
  Progress::unwind_on_signals();
  std::vector<std::string> messages;
  const int64_t changed_count =
      ckpt::remap(arguments.path, arguments.second_path, map, arguments.force,
                  Progress("remapping").on_progress(), get_default_storage(),
                  [&](const std::string& message) { messages.push_back(message); });
  print_messages(arguments, messages);
  const std::string path = resolve_path(arguments.second_path);
  if (arguments.json) {
    print_json({{"ok", true}, {"path", path}, {"changed", changed_count}});
  } else {
    fmt::print("{}: written, with a new device for {}\n", escape_string(path),
               pluralize(changed_count, "tensor"));
  }
  return kExitSuccess;
}

}  // namespace ckpt::cli
