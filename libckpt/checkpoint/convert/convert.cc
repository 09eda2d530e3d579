#include "ckpt/formats/convert.h"

#include <algorithm>

#include "base/caller.h"
#include "base/strings.h"
#include "base/throw_error.h"
#include "checkpoint/convert/config_files.h"
#include "checkpoint/convert/edited_source.h"
#include "ckpt/formats/open.h"
#include "formats/deepspeed/deepspeed.h"
#include "formats/hdf5/hdf5_format.h"
#include "formats/native/manifest_file.h"
#include "formats/replacement.h"
#include "formats/safetensors/safetensors.h"
#include "planning/restore/device_map.h"
#include "state/training_directory.h"
#include "tensor/cast.h"

namespace ckpt {
namespace {

constexpr int kMaxRankCount = 1 << 16;

struct OutputLocation {
  Path path;
  bool is_in_place = false;
  bool replaces_index_file = false;
};

// For a write in place over an index file, the output is the directory of that file.
OutputLocation locate_output(Storage& storage, const Path& from, const Path& to,
                             const SourceInfo& input) {
  if (resolve_path(from) != resolve_path(to)) return {to};
  if (is_training_format(input.format)) {
    throw_error(
        ErrorCode::kInvalid,
        "cannot rewrite {} in place: libckpt does not write {} directories. Give another output "
        "path.",
        quote_string(input.path), input.format);
  }
  const auto has_file = [&](std::string_view name) {
    return storage.get_file_type(resolve_path(to) / name) == FileType::kFile;
  };
  if (input.format == "safetensors" && has_file(kSafetensorsFileName) &&
      has_file(kSafetensorsIndexName)) {
    throw_error(ErrorCode::kInvalid,
                "cannot rewrite {} in place: it contains both {} and {}, and only one would be "
                "read. Give the path of one of those files.",
                quote_string(to.native()), kSafetensorsFileName, kSafetensorsIndexName);
  }
  if (input.files <= 1 || storage.get_file_type(resolve_path(to)) != FileType::kFile)
    return {to, true};
  const Path index = input.path;
  if (input.format != "safetensors" || index.filename() != kSafetensorsIndexName) {
    throw_error(
        ErrorCode::kInvalid,
        "cannot rewrite {} in place: it is an index of {} files, and the only index that libckpt "
        "writes is {}. Give another output path.",
        quote_string(input.path), input.format, kSafetensorsIndexName);
  }
  return {index.parent_path(), true, true};
}

// Returns the shard size that approximately keeps the shard count of a safetensors input, or 0 if
// it has no index.
int64_t get_input_shard_bytes(const SourceInfo& input) {
  return input.files > 1 ? std::max<int64_t>(1, input.stored_bytes / (input.files - 1)) : 0;
}

std::string get_suffix_format(const Path& path) {
  const std::string suffix = to_lower_case(path.extension().native());
  for (const Format& format : get_formats()) {
    if (std::ranges::contains(format.suffixes, suffix)) return std::string(format.name);
  }
  return std::string(kNativeFormat);
}

bool has_rank_shards(const std::string& format) {
  return format == kNativeFormat || format == "dcp";
}

void validate_options(const ConvertOptions& options) {
  const std::string& format = options.format;
  const auto require = [&](bool is_valid, const CallerText& option, std::string_view formats) {
    if (is_valid) return;
    throw_error(ErrorCode::kInvalid, "{} is for {} {}, but the output's format is {}.",
                select_for_caller(option), select_for_caller({.cpp = "the format", .cli = "--to"}),
                formats, format);
  };
  find_output_format(format);
  require(!options.compress || format == kNativeFormat, {.cpp = "compress", .cli = "--compress"},
          kNativeFormat);
  require(options.ranks <= 1 || has_rank_shards(format),
          {.cpp = "ranks above 1", .cli = "--ranks above 1"}, "ckpt or dcp");
  require(options.max_shard_bytes == 0 || format == "safetensors",
          {.cpp = "max_shard_bytes", .cli = "--max-shard-size"}, "safetensors");
  if (options.ranks < 0 || options.ranks > kMaxRankCount) {
    throw_error(ErrorCode::kInvalid, "{} is {}, but must be from 1 to {}.",
                select_for_caller({.cpp = "ranks", .cli = "--ranks"}), options.ranks,
                kMaxRankCount);
  }
}

// Calls `write_files` in a transaction on `path`, commits it, and logs what that deleted.
void write_output(Storage& storage, const Path& path, const ConvertOptions& options,
                  const std::function<void(WriteTransaction&)>& write_files) {
  const std::unique_ptr<WriteTransaction> transaction = begin_output(
      storage, path, options.format,
      options.force ? ReplacePolicy::kForce : ReplacePolicy::kNothing, options.max_shard_bytes > 0);
  write_files(*transaction);
  const std::vector<Path> deleted = transaction->commit();
  if (!options.log) return;
  for (const std::string& message : format_deletions(storage, deleted)) options.log(message);
  if (options.format != "safetensors" || !transaction->is_directory()) return;
  const std::string competitor = find_competing_checkpoint(storage, transaction->path());
  if (competitor.empty()) return;
  options.log(
      fmt::format("{} was kept, and a program that loads its directory may read it instead of "
                  "the output. Delete it if it is no longer needed.",
                  quote_string((transaction->path() / competitor).native())));
}

void write_edited(Storage& storage, Source& source, const Edits& edits,
                  const OutputLocation& output, const ConvertOptions& options,
                  const Path& config_input_path = {}) {
  source.defer_checksums();
  EditedSource edited(source, edits);
  check_no_unreadable_datasets(edited.tree());
  FormatOptions format_options{options.max_shard_bytes, options.on_progress, options.ranks,
                               output.replaces_index_file, options.compress};
  if (source.info().format == kNativeFormat) {
    format_options.metrics =
        read_manifest(storage, source.info().path).value_or(Manifest{}).metrics;
  }
  ConfigFiles config_files(storage, config_input_path);
  write_output(storage, output.path, options, [&](WriteTransaction& transaction) {
    config_files.add_new_files(transaction);
    find_output_format(options.format).write(edited, transaction, format_options);
  });
  config_files.replace_existing_files();
  if (options.log) std::ranges::for_each(config_files.get_messages(), options.log);
}

}  // namespace

std::string convert(const Path& from, const Path& to, const ConvertOptions& options,
                    Storage& storage) {
  ConvertOptions effective = options;
  if (!options.format.empty()) validate_options(options);
  Edits edits{.names = {.select = options.select,
                        .include = options.include,
                        .exclude = options.exclude,
                        .rename = options.rename,
                        .rename_regex = options.rename_regex},
              .drops_tied_names = options.drop_tied};
  if (!options.dtype.empty()) edits.dtype = parse_cast_target(options.dtype);
  const std::unique_ptr<Source> source = open(from, storage);
  const SourceInfo& input = source->info();
  reject_zero3_model_file(*source);
  const bool keeps_format = options.format.empty() || options.format == input.format;
  const OutputLocation output =
      keeps_format ? locate_output(storage, from, to, input) : OutputLocation{to};
  if (options.format.empty()) {
    effective.format = output.is_in_place ? input.format : get_suffix_format(to);
    validate_options(effective);
  }
  edits.drops_rank_buffers = options.ranks == 1 && !has_rank_shards(effective.format);
  if (effective.format == "safetensors" && options.max_shard_bytes == 0) {
    if (output.is_in_place && input.files > 1) {
      effective.max_shard_bytes = get_input_shard_bytes(input);
    } else if (!to.has_filename()) {
      effective.max_shard_bytes = INT64_MAX;  // A trailing slash requests a directory.
    }
  }
  write_edited(storage, *source, edits, output, effective,
               options.copy_config_files && !output.is_in_place ? from : Path());
  return effective.format;
}

int64_t remap(const Path& from, const Path& to, const DeviceMap& map, bool force,
              const ProgressCallback& on_progress, Storage& storage,
              const std::function<void(const std::string&)>& log) {
  const std::unique_ptr<Source> source = open(from, storage);
  const SourceInfo& input = source->info();
  const Retags retags = remap_devices(*source, map);
  const int64_t changed_count = std::ranges::count_if(retags, [&](const auto& retag) {
    return source->tensor(retag.first).devices != std::vector{retag.second};
  });
  ConvertOptions options{
      .format = input.format, .force = force, .on_progress = on_progress, .log = log};
  if (input.format == kNativeFormat) {
    options.compress = source->is_compressed();
  } else if (is_training_format(input.format)) {
    options.format = kNativeFormat;
  } else {
    const PathProbe probe(storage, input.path);
    const Format* format = detect_format(probe);
    if (format != nullptr && format->retag != nullptr) {
      options.format = format->name;
      write_output(storage, to, options, [&](WriteTransaction& transaction) {
        format->retag(probe, retags, transaction, on_progress);
      });
      return changed_count;
    }
    if (probe.file && input.files > 1) {
      if (input.format != "safetensors") {
        throw_error(ErrorCode::kInvalid, "{} is an index of {} files. Remap each of those files.",
                    quote_string(input.path), input.format);
      }
      options.max_shard_bytes = get_input_shard_bytes(input);
    }
  }
  write_edited(storage, *source, {.devices = retags}, locate_output(storage, from, to, input),
               options);
  return changed_count;
}

}  // namespace ckpt
