#include "checkpoint/convert/config_files.h"

#include <algorithm>
#include <array>

#include "base/caller.h"
#include "base/strings.h"
#include "base/throw_error.h"
#include "formats/safetensors/safetensors.h"
#include "storage/file_bytes.h"

namespace ckpt {
namespace {

// The files are read into memory. The largest tokenizers have some tens of megabytes.
constexpr int64_t kMaxConfigFileBytes = 256 << 20;

bool is_config_file_name(const std::string& name) {
  constexpr std::array<std::string_view, 14> kNames = {"added_tokens.json",
                                                       "bpe.codes",
                                                       "chat_template.jinja",
                                                       "chat_template.json",
                                                       "config.json",
                                                       "merges.txt",
                                                       "normalizer.json",
                                                       "sentencepiece.bpe.model",
                                                       "special_tokens_map.json",
                                                       "spiece.model",
                                                       "spm.model",
                                                       "tekken.json",
                                                       "vocab.json",
                                                       "vocab.txt"};
  constexpr std::array<std::string_view, 5> kSuffixes = {"_config.json", "tokenizer.json",
                                                         "tokenizer.model", ".spm", ".tiktoken"};
  return !name.starts_with('.') &&
         (std::ranges::contains(kNames, name) ||
          std::ranges::any_of(kSuffixes, [&](auto suffix) { return name.ends_with(suffix); }));
}

std::optional<std::string> read_config_file(Storage& storage, const Path& path) {
  const std::unique_ptr<ReadableFile> file = storage.open(path);
  if (!file) return std::nullopt;
  if (file->size() > kMaxConfigFileBytes) {
    throw_error(
        ErrorCode::kInvalid,
        "{} has {} bytes, and the limit for a config or tokenizer file is {}. Pass {}.",
        quote_string(path.native()), file->size(), kMaxConfigFileBytes,
        select_for_caller({.cpp = ".copy_config_files = false", .cli = "--no-config-files"}));
  }
  return read_bytes(*file, 0, file->size());
}

}  // namespace

ConfigFiles::ConfigFiles(Storage& storage, const Path& input_path) : storage_(storage) {
  if (input_path.empty()) return;
  input_directory_ = resolve_path(input_path);
  if (storage.get_file_type(input_directory_) != FileType::kDirectory) {
    if (!is_standard_model_name(input_path.filename().native())) return;
    // In a download cache, the resolved file is in another directory.
    input_directory_ = resolve_path(input_path.has_parent_path() ? input_path.parent_path() : ".");
  }
  std::ranges::copy_if(storage.list_directory(input_directory_), std::back_inserter(names_),
                       is_config_file_name);
  std::ranges::sort(names_);
}

void ConfigFiles::add_new_files(WriteTransaction& transaction) {
  if (!transaction.is_directory()) return;
  for (const std::string& name : names_) {
    if (transaction.is_name_in_use(name)) {
      existing_outputs_.push_back(transaction.path() / name);
    } else if (const auto contents = read_config_file(storage_, input_directory_ / name)) {
      write_and_close(*transaction.create_file(name), *contents);
      messages_.push_back(fmt::format("copied {}.", quote_string(name)));
    }
  }
}

void ConfigFiles::replace_existing_files() {
  for (const Path& path : existing_outputs_) {
    const auto contents = read_config_file(storage_, input_directory_ / path.filename());
    if (!contents || contents == read_config_file(storage_, path)) continue;
    const auto transaction = storage_.begin_transaction(path, {.is_directory = false});
    write_and_close(*transaction->create_index_file(), *contents);
    transaction->commit();
    messages_.push_back(fmt::format("replaced {}.", quote_string(path.native())));
  }
}

}  // namespace ckpt
