// Reading and writing small byte ranges as strings.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "ckpt/storage/storage.h"

namespace ckpt {

/// Returns fewer than `size` bytes only at end of file.
std::string read_bytes(ReadableFile& file, int64_t offset, int64_t size);

void write_and_close(WritableFile& file, std::string_view bytes);

/// Returns a ReadableFile whose contents are `bytes`.
std::shared_ptr<ReadableFile> make_memory_file(std::shared_ptr<const std::string> bytes);

/// Returns a ReadableFile of `size` bytes that calls `fetch` for its contents on each read.
std::shared_ptr<ReadableFile> make_memory_file(
    int64_t size, std::function<std::shared_ptr<const std::string>()> fetch);

/// Whether `name`, taken from an index file, refers to a file in or below the index's directory.
bool is_safe_relative_path(const std::string& name);

[[noreturn]] void throw_file_changed(const Path& path);

}  // namespace ckpt
