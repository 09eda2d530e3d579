#include <sys/prctl.h>
#include <sys/time.h>
#include <unistd.h>

#include <csignal>

#include "base/parallel.h"
#include "base/strings.h"
#include "base/subprocess.h"
#include "base/throw_error.h"
#include "formats/hdf5/mapping.h"
#include "formats/hdf5/structure.h"
#include "planning/index/page.h"
#include "storage/file_bytes.h"
#include "storage/posix/posix_file_system.h"
#include "storage/staging.h"

namespace ckpt::hdf5 {
namespace {

// Returns the child process's reply: a list of the tree and each dataset. On failure the reply is
// instead a string (a corrupt file) or bytes (an unsupported file).
Node parse_to_reply(const Path& path, const std::function<void()>& progress) {
  Contents contents = parse_structure(path, progress);
  Node reply = Node::list();
  reply.children.push_back(std::move(contents.tree));
  for (const auto& [name, info, element, chunk_bytes, offset] : contents.datasets) {
    reply.children.push_back(
        Node::list({Node::string(name), Node::string(info.dtype.name),
                    Node::string(element.dtype.name), make_shape_node(info.shape),
                    make_shape_node(Dims{info.dtype.size, element.swap_width, element.is_padded,
                                         chunk_bytes, offset})}));
  }
  return reply;
}

Dataset decode_dataset(const std::vector<Node>& fields) {
  const Dims numbers = to_dims(fields.at(4));
  Dataset dataset;
  dataset.name = fields[0].text;
  dataset.info.dtype = {fields[1].text, static_cast<int>(numbers.at(0))};
  dataset.info.shape = to_dims(fields[3]);
  dataset.info.devices = {Device::host()};
  dataset.element.dtype = {fields[2].text, dataset.info.dtype.size};
  dataset.element.swap_width = static_cast<int>(numbers.at(1));
  dataset.element.is_padded = numbers.at(2) != 0;
  dataset.chunk_bytes = numbers.at(3);
  dataset.offset = numbers.at(4);
  return dataset;
}

[[noreturn]] void throw_corrupt(const PathProbe& probe, std::string_view cause) {
  throw_error(ErrorCode::kDamaged, "{} is truncated or corrupt ({}). {}",
              quote_string(probe.path.native()), cause, kDownloadHint);
}

// Prepares a child process that may crash: it leaves no core dump and prints nothing, and the
// parent's signal handlers do not run in it.
void isolate_child_process() {
  prctl(PR_SET_DUMPABLE, 0);
  close(STDOUT_FILENO);
  close(STDERR_FILENO);
  for (int number = 1; number < NSIG; ++number) std::signal(number, SIG_DFL);
  for (const int number : {SIGINT, SIGTERM, SIGUSR1, SIGUSR2}) std::signal(number, SIG_IGN);
  sigset_t empty_mask;
  sigemptyset(&empty_mask);
  sigprocmask(SIG_SETMASK, &empty_mask, nullptr);
}

// Parses in a child process, because libhdf5 crashes or loops forever on some corrupt files.
Contents parse_in_subprocess(const PathProbe& probe, const Path& local_path) {
  // SIGPROF kills the child after this much CPU time on one object, which may be a large table or
  // have many chunks.
  const itimerval cpu_timeout{{}, {2 + probe.size / 10'000'000, 0}};
  const auto restart_timer = [&] { setitimer(ITIMER_PROF, &cpu_timeout, nullptr); };
  const auto parse_file = [&](const Subprocess::Channel& parent) {
    isolate_child_process();
    restart_timer();
    try {
      parent.send(encode_tree(parse_to_reply(local_path, restart_timer)));
    } catch (const Hdf5Error& error) {
      parent.send(encode_tree(Node::string(error.what())));
    } catch (const Error& error) {
      parent.send(encode_tree({Kind::kBytes, 0, error.what()}));
    }
  };
  const std::optional<std::string> bytes = Subprocess(parse_file).receive();
  if (!bytes) throw_corrupt(probe, "the HDF5 library crashed or timed out while parsing it");
  Node reply = decode_tree(*bytes);
  if (reply.kind == Kind::kString) throw_corrupt(probe, reply.text);
  if (reply.kind == Kind::kBytes) {
    throw_error(ErrorCode::kInvalid, "{} {}.", quote_string(probe.path.native()), reply.text);
  }
  Contents contents{std::move(reply.children.at(0)), {}};
  for (const Node& fields : std::span(reply.children).subspan(1)) {
    contents.datasets.push_back(decode_dataset(fields.children));
  }
  return contents;
}

// Copies a remote file into `directory`, because libhdf5 opens only local paths.
Path download_file(const PathProbe& probe, const Path& directory) {
  Path local_path = directory / "download.h5";
  const std::unique_ptr<WritableFile> file = PosixFileSystem().create_file(local_path, {});
  const StorageLimits limits = probe.storage.get_limits(probe.path);
  const auto request_count = static_cast<size_t>(probe.size / limits.request_bytes + 1);
  parallel_for(request_count, static_cast<size_t>(limits.concurrency), {},
               [&](size_t index, size_t /*worker*/) {
                 const int64_t offset = static_cast<int64_t>(index) * limits.request_bytes;
                 const std::string bytes = read_bytes(
                     *probe.file, offset, std::min(limits.request_bytes, probe.size - offset));
                 file->write(offset, std::as_bytes(std::span(bytes)), Access::kCached);
               });
  return local_path;
}

// Returns the tensors' ids, in the order of `datasets`.
std::vector<TensorId> add_tensors(const PathProbe& probe, const Path& local_path,
                                  std::vector<Dataset> datasets, FileSource& source) {
  std::vector<TensorId> ids(datasets.size());
  std::vector<Dataset> chunked;
  std::vector<size_t> chunked_indices;
  for (size_t i = 0; i < datasets.size(); ++i) {
    auto& [name, info, element, chunk_bytes, offset] = datasets[i];
    if (offset < 0) {
      chunked.push_back(std::move(datasets[i]));
      chunked_indices.push_back(i);
      continue;
    }
    const BlobId blob = source.blobs().add({0, offset, info.bytes(), name});
    ids[i] = source.add_tensor(
        info, {{Box::from_shape(info.shape), blob, 0, {}, element.swap_width}}, name);
  }
  if (chunked.empty()) return ids;
  try {
    TensorId next = source.adopt(std::make_unique<ChunkedSource>(local_path, std::move(chunked)),
                                 std::ssize(chunked_indices));
    for (const size_t index : chunked_indices) ids[index] = next++;
  } catch (const Hdf5Error& error) {
    throw_corrupt(probe, error.what());
  }
  return ids;
}

}  // namespace

std::unique_ptr<Source> open_file(const PathProbe& probe) {
  auto source = std::make_unique<FileSource>(probe, "hdf5");
  LocalScratchDirectory scratch;  // ChunkedSource keeps its file open after the deletion.
  const Path local_path =
      is_uri(probe.path) ? download_file(probe, scratch.get_path()) : probe.path;
  const Hdf5Lock lock;
  Contents contents = parse_in_subprocess(probe, local_path);
  const std::vector<TensorId> ids =
      add_tensors(probe, local_path, std::move(contents.datasets), *source);
  // libhdf5 opened the file by path, so check that it is still the probed file.
  if (const PathProbe current(probe.storage, probe.path);
      current.size != probe.size || current.head != probe.head) {
    throw_file_changed(probe.path);
  }
  for_each_node(Kind::kTensor, contents.tree,
                [&](Node& leaf) { leaf.number = ids.at(leaf.number); });
  const int ranks = apply_tree_metadata(contents.tree, *source);
  source->finish(std::move(contents.tree), ranks);
  return source;
}

}  // namespace ckpt::hdf5
