// Every chunk except the last has kMaxChunkBytes, and the last may be empty. Chunk 0 is written
// last.
#include "distributed/chunked_store.h"

namespace ckpt {
namespace {

std::string make_chunk_key(const std::string& key, size_t chunk) {
  return key + "/" + std::to_string(chunk);
}

}  // namespace

void ChunkedStore::send(const std::string& key, std::string_view message) {
  for (size_t chunk = message.size() / kMaxChunkBytes + 1; chunk-- > 0;) {
    store_.set(make_chunk_key(key, chunk),
               std::string(message.substr(chunk * kMaxChunkBytes, kMaxChunkBytes)));
  }
}

std::optional<std::string> ChunkedStore::receive(const std::string& key) {
  std::string message;
  for (size_t chunk = 0; message.size() == chunk * kMaxChunkBytes; ++chunk) {
    const std::optional<std::string> bytes = store_.get(make_chunk_key(key, chunk));
    if (!bytes) return std::nullopt;
    message += *bytes;
  }
  return message;
}

void ChunkedStore::remove(const std::string& key, size_t size) {
  for (size_t chunk = 0; chunk <= size / kMaxChunkBytes; ++chunk)
    store_.remove(make_chunk_key(key, chunk));
}

}  // namespace ckpt
