#include "commands.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <map>

#include "base/caller.h"
#include "ckpt/base/error.h"
#include "output.h"

namespace ckpt::cli {

namespace {

CLI::Option* make_repeatable(CLI::Option* option, const char* type_name) {
  return option->type_name(type_name)->allow_extra_args(false);
}

void add_filter_options(CLI::App& command, NameFilter& filter) {
  make_repeatable(command.add_option("--include", filter.include, "Keep only the names that match"),
                  "GLOB");
  make_repeatable(command.add_option("--exclude", filter.exclude, "Omit the names that match"),
                  "GLOB");
}

void add_read_options(CLI::App& inspect_command, CLI::App& diff_command, Arguments& arguments) {
  add_filter_options(inspect_command, arguments.filter);
  add_filter_options(diff_command, arguments.filter);
  inspect_command.add_flag("--all", arguments.all,
                           "List every name, without folding repeated layers");
  inspect_command.add_flag("--stats", arguments.stats,
                           "Read the tensors: min, max, mean, NaNs and Infs");
  diff_command.add_option("--atol", arguments.atol, "Allow |a - b| up to atol + rtol * |b|");
  diff_command.add_option("--rtol", arguments.rtol,
                          "See --atol. With neither, values must be bit-identical");
  diff_command.add_flag("--all", arguments.all, "List every difference, not only the first 40");
}

void add_write_options(CLI::App& convert_command, CLI::App& remap_command, Arguments& arguments) {
  convert_command
      .add_option("--to", arguments.to,
                  "ckpt, torch, safetensors, hdf5, dcp or libtorch. Default: inferred from OUT's "
                  "suffix, otherwise ckpt")
      ->type_name("FORMAT");
  convert_command.add_option("--select", arguments.select, "Make this subtree the root")
      ->type_name("NAME");
  add_filter_options(convert_command, arguments.filter);
  make_repeatable(convert_command.add_option("--rename", arguments.rename,
                                             "Replace the name prefix OLD with NEW"),
                  "OLD=NEW");
  make_repeatable(
      convert_command.add_option(
          "--rename-regex", arguments.rename_regex,
          "Replace every match of PATTERN in a name. \\1 in REPLACEMENT inserts a group"),
      "PATTERN=REPLACEMENT");
  convert_command.add_flag("--drop-tied", arguments.drop_tied,
                           "Keep only the first name of a tied tensor, as save_pretrained does");
  convert_command.add_flag(
      "--no-config-files", arguments.no_config_files,
      "Do not copy Hugging Face config and tokenizer files to a directory OUT");
  convert_command.add_option("--dtype", arguments.dtype, "Cast floats to bf16, fp16, fp32 or fp64");
  convert_command.add_flag("--compress", arguments.compress, "For ckpt: compress losslessly");
  convert_command
      .add_option("--ranks", arguments.ranks,
                  "For ckpt and dcp: shard tensors for this many ranks. For other formats, 1 keeps "
                  "only rank 0's buffers")
      ->check(CLI::Range(1, 1 << 16));
  convert_command
      .add_option(
          "--max-shard-size", arguments.max_shard_size,
          "For safetensors: write OUT as a directory of shards of at most SIZE, such as 5GB")
      ->type_name("SIZE");
  make_repeatable(
      remap_command.add_option("--map", arguments.map,
                               "A saved device or a glob of names, and its new device, as in "
                               "'cuda:*=cpu'. The first match wins"),
      "FROM=TO")
      ->required();
  for (CLI::App* command : {&convert_command, &remap_command}) {
    command->add_flag("--force", arguments.force, "Overwrite OUT if it exists");
  }
}

}  // namespace

int run_command_line(std::vector<std::string> command_line) {
  current_caller = Caller::kCli;
  CLI::App app(
      "Inspects, compares and converts checkpoints, and checks launches. Exit status: 0 on "
      "success, 1 for corruption, a difference or a failed check, and 2 for any other error.",
      "ckpt");
  app.set_version_flag("--version", "ckpt " CKPT_VERSION);
  app.require_subcommand(1);
  Arguments arguments;
  std::map<const CLI::App*, std::function<int()>> actions;
  const auto add_command = [&](const char* name, int (*action)(const Arguments&),
                               const char* description, const char* first_name = "PATH",
                               const char* second_name = nullptr) -> CLI::App& {
    CLI::App* command = app.add_subcommand(name, description);
    command->add_option(first_name, arguments.path, "A checkpoint of any format")->required();
    if (second_name != nullptr) {
      command
          ->add_option(second_name, arguments.second_path,
                       action == run_diff ? "The checkpoint to compare with" : "The output path")
          ->required();
    }
    command->add_flag("--json", arguments.json, "Print one JSON object");
    actions[command] = [&arguments, action] { return action(arguments); };
    return *command;
  };
  CLI::App& inspect_command =
      add_command("inspect", run_inspect, "List tensors, values, sizes, devices and ranks");
  add_command("verify", run_verify, "Read every stored byte, and check it against its checksum");
  add_read_options(inspect_command,
                   add_command("diff", run_diff, "Compare tensors and values by name", "A", "B"),
                   arguments);
  CLI::App& convert_command =
      add_command("convert", run_convert, "Write a checkpoint in another format", "IN", "OUT");
  add_write_options(
      convert_command,
      add_command("remap", run_remap, "Write a copy with other device tags", "IN", "OUT"),
      arguments);
  std::function<int()> doctor_action = add_doctor_command(app, arguments.json);
  actions[app.get_subcommand("doctor")] = std::move(doctor_action);

  try {
    std::ranges::reverse(command_line);  // CLI11 expects the arguments in reverse order.
    app.parse(command_line);
    const int status = actions.at(app.get_subcommands().at(0))();
    flush_output();
    return status;
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? kExitSuccess : kExitError;
  } catch (const Error& error) {
    print_error(error.what(), arguments.json);
    return error.code() == ErrorCode::kDamaged ? kExitCheckFailed : kExitError;
  } catch (const std::exception& error) {
    print_error(error.what(), arguments.json);
    return kExitError;
  }
}

}  // namespace ckpt::cli
