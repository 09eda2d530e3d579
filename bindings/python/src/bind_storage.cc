// Whole-file access through Storage, for the files that frameworks keep next to a checkpoint.
#include <fmt/format.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "base/parallel.h"
#include "base/strings.h"
#include "base/throw_error.h"
#include "ckpt/storage/storage.h"
#include "codec/digest.h"
#include "module.h"
#include "session.h"
#include "storage/file_bytes.h"
#include "storage/staging.h"
#include "storage/tree_transaction.h"

namespace ckpt::python {
namespace {

using ByteArray = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

constexpr int64_t kDigestBlockBytes = 4 << 20;
constexpr size_t kConcurrentRequestCount = 8;

/// Returns the hexadecimal digest of each block of a file of `size` bytes. `transfer_block(offset,
/// size, worker)` reads or writes a block, and returns its bytes.
std::vector<std::string> transfer_blocks(int64_t size, Session& session,
                                         const auto& transfer_block) {
  std::vector<std::string> digests((size + kDigestBlockBytes - 1) / kDigestBlockBytes);
  parallel_for(digests.size(), kConcurrentRequestCount,
               session.coordinator().make_progress_callback(), [&](size_t block, size_t worker) {
                 const int64_t offset = static_cast<int64_t>(block) * kDigestBlockBytes;
                 const std::span<const std::byte> bytes =
                     transfer_block(offset, std::min(kDigestBlockBytes, size - offset), worker);
                 const Digest digest = compute_digest(bytes.data(), bytes.size());
                 digests[block] = fmt::format("{:016x}{:016x}", digest.high, digest.low);
                 add_progress(std::ssize(bytes));
               });
  return digests;
}

std::unique_ptr<ReadableFile> open_existing_file(const Path& path) {
  std::unique_ptr<ReadableFile> file = get_default_storage().open(resolve_path(path));
  if (!file) throw_error(ErrorCode::kNotFound, "{} does not exist.", quote_string(path.native()));
  return file;
}

std::vector<std::string> write_whole_file(const Path& path, const ByteArray& contents,
                                          Session& session) {
  const std::unique_ptr<WriteTransaction> transaction =
      get_default_storage().begin_transaction(resolve_path(path), {.is_directory = false});
  const std::unique_ptr<WritableFile> file = transaction->create_index_file();
  const auto bytes = std::as_bytes(std::span(contents.data(), contents.size()));
  const bool is_aligned = reinterpret_cast<uintptr_t>(bytes.data()) % kDirectAlignment == 0;
  file->reserve(std::ssize(bytes));
  std::vector<std::string> digests =
      transfer_blocks(std::ssize(bytes), session, [&](int64_t offset, int64_t size, size_t) {
        const bool is_direct = is_aligned && size == kDigestBlockBytes;
        const std::span<const std::byte> block = bytes.subspan(offset, size);
        file->write(offset, block, is_direct ? Access::kDirect : Access::kCached);
        return block;
      });
  file->sync_and_close();
  transaction->commit();
  return digests;
}

// Reads through the page cache, because the caller loads the file next.
std::vector<std::string> compute_file_digests(const Path& path, Session& session) {
  const std::unique_ptr<ReadableFile> file = open_existing_file(path);
  std::vector<std::vector<std::byte>> buffers(kConcurrentRequestCount);
  return transfer_blocks(file->size(), session, [&](int64_t offset, int64_t size, size_t worker) {
    buffers[worker].resize(size);
    return std::span(buffers[worker]).first(file->read(offset, buffers[worker], Access::kCached));
  });
}

// Like resolve_path(), but does not follow a symbolic link in the last component.
Path resolve_parent(const Path& path) {
  if (is_uri(path) || !path.has_filename()) return resolve_path(path);
  return resolve_path(path.has_parent_path() ? path.parent_path() : ".") / path.filename();
}

// Lets Python end a transaction at a definite time. The other methods must not follow `close`.
struct TreeHandle {
  std::unique_ptr<TreeTransaction> transaction;

  [[nodiscard]] TreeTransaction& get() const {
    if (!transaction) throw_error(ErrorCode::kInvalid, "the transaction is closed.");
    return *transaction;
  }
};

void bind_trees(nb::module_& m) {
  nb::class_<TreeHandle>(m, "TreeTransaction")
      .def("get_output_path",
           [](const TreeHandle& handle) {
             return nb::steal<nb::str>(
                 PyUnicode_DecodeFSDefault(handle.get().get_output_path().c_str()));
           })
      .def(
          "commit",
          [](const TreeHandle& handle, const std::vector<Path>& old_names, const Path& index_name) {
            handle.get().commit({old_names.begin(), old_names.end()}, index_name);
          },
          WithoutGil())
      .def("close", [](TreeHandle& handle) { handle.transaction.reset(); }, WithoutGil());
  m.def(
      "begin_tree_transaction",
      [](const Path& path) {
        return TreeHandle{begin_tree_transaction(get_default_storage(), resolve_path(path))};
      },
      WithoutGil());
  m.def(
      "remove_tree",
      [](const Path& path, const std::vector<std::string>& index_names) {
        begin_tree_transaction(get_default_storage(), resolve_parent(path))
            ->remove_target(index_names);
      },
      WithoutGil());
  m.def(
      "recover_trees",
      [](const Path& path) {
        return recover_trees(get_default_storage(), resolve_path(path)).errors;
      },
      WithoutGil());
}

}  // namespace

void bind_storage(nb::module_& parent) {
  nb::module_ m = parent.def_submodule("storage");
  m.attr("DIGEST_BLOCK_BYTES") = kDigestBlockBytes;
  m.def("resolve_path", [](const Path& path) {
    return nb::steal<nb::str>(PyUnicode_DecodeFSDefault(resolve_path(path).c_str()));
  });
  m.def(
      "is_directory",
      [](const Path& path) {
        return get_default_storage().get_file_type(resolve_path(path)) == FileType::kDirectory;
      },
      WithoutGil());
  m.def(
      "list_directory",
      [](const Path& path) {
        const auto names = get_default_storage().list_directory(resolve_path(path));
        return std::vector<Path>(names.begin(), names.end());
      },
      WithoutGil());
  m.def(
      "get_file_size",
      [](const Path& path) {
        const std::unique_ptr<ReadableFile> file = get_default_storage().open(resolve_path(path));
        return file ? std::optional(file->size()) : std::nullopt;
      },
      WithoutGil());
  m.def("read_file", [](const Path& path) {
    std::string contents;
    {
      const nb::gil_scoped_release release;
      const std::unique_ptr<ReadableFile> file = open_existing_file(path);
      contents = read_bytes(*file, 0, file->size());
    }
    return nb::bytes(contents.data(), contents.size());
  });
  m.def("write_file", write_whole_file, WithoutGil());
  m.def("compute_digests", compute_file_digests, WithoutGil());
  m.def(
      "remove_file", [](const Path& path) { get_default_storage().remove_file(path); },
      WithoutGil());
  m.def(
      "move_checkpoint",
      [](const Path& from, const Path& to) {
        get_default_storage().move_checkpoint(resolve_parent(from), resolve_parent(to),
                                              std::string(kNativeIndexName));
      },
      WithoutGil());
  bind_trees(m);
}

}  // namespace ckpt::python
