#include "transfer/ring_reader.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <deque>
#include <exception>
#include <map>
#include <set>

#include "base/peer_exchange.h"

namespace ckpt {
namespace {

constexpr int64_t kRingMessageBytes = 16 << 20;

/// Starts every message, so that all ranks get the same measurements and reach the same decision.
struct MessageHeader {
  double read_speed = 0;     ///< Bytes per second, for reading this message's blocks.
  double network_speed = 0;  ///< Bytes per second, for the sender's fastest exchange so far.
};

/// One file range in a message. If the file has no digest for it, the sender's digest follows it.
struct MessageEntry {
  std::span<const BlockRead> reads;  ///< All of this rank's reads of the range.
  int64_t offset = 0;                ///< In the message.

  [[nodiscard]] int64_t size() const {
    return reads[0].stored_size + (reads[0].digest ? 0 : int64_t{sizeof(Digest)});
  }
};

/// The layout of the blocks that one rank reads and sends together.
struct RingMessage {
  std::vector<MessageEntry> entries;
  int64_t size = sizeof(MessageHeader);
};

/// Returns a multiple of `rank_count` messages, the last of which may be empty.
std::vector<RingMessage> split_into_messages(std::span<const BlockRead> blocks, int rank_count) {
  std::vector<MessageEntry> entries;
  int64_t total_bytes = sizeof(MessageHeader);
  for (size_t first = 0, next = 1; first < blocks.size(); first = next++) {
    while (next < blocks.size() && blocks[next].location() == blocks[first].location()) ++next;
    entries.push_back({blocks.subspan(first, next - first)});
    total_bytes += entries.back().size();
  }
  const int64_t limit = std::min(kRingMessageBytes, total_bytes / rank_count + 1);
  std::vector<RingMessage> messages;
  for (const MessageEntry& entry : entries) {
    if (messages.empty() || messages.back().size >= limit) messages.emplace_back();
    messages.back().entries.push_back({entry.reads, messages.back().size});
    messages.back().size += entry.size();
  }
  messages.resize((messages.size() + rank_count - 1) / rank_count * rank_count);
  return messages;
}

double measure_speed(int64_t byte_count, const auto& transfer) {
  const auto start = std::chrono::steady_clock::now();
  transfer();
  return static_cast<double>(byte_count) /
         std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

class RingReader {
 public:
  RingReader(BlockStore& store, const ReadOptions& options, std::vector<BlockRead>& unread_blocks)
      : store_(store), options_(options), unread_blocks_(unread_blocks) {}

  // In each round, every rank reads one message and forwards the others' messages.
  void all_gather(const Ring& ring, std::span<const BlockRead> blocks) {
    const std::vector<RingMessage> messages = split_into_messages(blocks, ring.size);
    double network_speed = 0;
    size_t first = 0;  // The first message of the round.
    for (bool is_faster = true; is_faster && first < messages.size(); first += ring.size) {
      const auto get_message = [&](int step) -> const RingMessage& {
        return messages[first + (ring.index - step + ring.size) % ring.size];
      };
      const MessageHeader local_header{
          measure_speed(get_message(0).size, [&] { read_message(get_message(0)); }), network_speed};
      std::memcpy(send_buffer_.data(), &local_header, sizeof local_header);
      std::vector<MessageHeader> headers(ring.size);
      for (int step = 0; step < ring.size; ++step) {
        std::memcpy(&headers[step], send_buffer_.data(), sizeof(MessageHeader));
        run_unless_failed([&] { decode_message(get_message(step)); });
        if (step + 1 == ring.size) break;
        const std::span outgoing = std::span(send_buffer_).first(get_message(step).size);
        const std::span incoming = std::span(receive_buffer_).first(get_message(step + 1).size);
        const auto exchange = [&] { options_.peers->pass(ring, outgoing, incoming); };
        network_speed = std::max(network_speed, measure_speed(std::ssize(incoming), exchange));
        std::swap(send_buffer_, receive_buffer_);
      }
      // Compares the slowest link with the slowest reader. The first round's headers have no
      // network speed yet.
      is_faster = !ring.adaptive || first == 0 ||
                  std::ranges::min(headers, {}, &MessageHeader::network_speed).network_speed >
                      std::ranges::min(headers, {}, &MessageHeader::read_speed).read_speed;
    }
    for (const RingMessage& message : std::span(messages).subspan(first)) {
      for (const MessageEntry& entry : message.entries) unread_blocks_.append_range(entry.reads);
    }
  }

  void throw_if_failed() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  void run_unless_failed(const auto& action) {
    try {
      if (!error_) action();
    } catch (...) {
      error_ = std::current_exception();
    }
  }

  // A block that cannot be read leaves stale bytes in the message, which fail the digest check.
  void read_message(const RingMessage& message) {
    bool is_complete = false;
    run_unless_failed([&] {
      std::deque<View> targets;
      std::vector<BlockRead> reads;
      for (const auto& [entry_reads, offset] : message.entries) {
        BlockRead& read = reads.emplace_back(entry_reads[0]);
        read.destination = &targets.emplace_back(
            View::make_dense(&send_buffer_[offset], {{0}, {read.stored_size}}, 1));
        read.box = &read.destination->box;
        read.begin = read.decompressed_size = 0;
        read.layout = nullptr;
        read.rows = {};
        read.is_shared = false;
      }
      try {
        read_blocks(std::move(reads), store_, {});
        is_complete = true;
      } catch (const Error&) {  // The error recurs when this rank reads its unread blocks.
      }
    });
    for (const auto& [reads, offset] : message.entries) {
      if (reads[0].digest) continue;
      std::byte* bytes = &send_buffer_[offset];
      const Digest digest = is_complete ? compute_digest(bytes, reads[0].stored_size) : Digest();
      std::memcpy(bytes + reads[0].stored_size, &digest, sizeof digest);
    }
  }

  void decode_message(const RingMessage& message) {
    std::set<Device> devices;
    for (const MessageEntry& entry : message.entries) {
      for (const BlockRead& block : entry.reads) devices.insert(block.destination->device);
    }
    std::vector<char> is_decoded(message.entries.size());
    const auto decode_entry = [&](size_t index, TransferWorker& worker) {
      const auto& [reads, offset] = message.entries[index];
      std::byte* bytes = &send_buffer_[offset];
      const int64_t size = reads[0].stored_size;
      Digest expected_digest = reads[0].digest.value_or(Digest());
      if (!reads[0].digest) std::memcpy(&expected_digest, bytes + size, sizeof(Digest));
      if (compute_digest(bytes, size) != expected_digest) return;
      for (const BlockRead& block : reads) {
        store_.update_checksum(block, bytes);
        decode_block(block, bytes, store_, worker);
      }
      is_decoded[index] = 1;
    };
    run_transfers(message.entries.size(), devices, options_.streams, {}, decode_entry);
    int64_t decoded_bytes = 0;
    for (size_t i = 0; i < is_decoded.size(); ++i) {
      for (const BlockRead& block : message.entries[i].reads) {
        if (is_decoded[i] == 0) unread_blocks_.push_back(block);
        decoded_bytes += is_decoded[i] * block.stored_size;
      }
    }
    if (options_.on_progress) options_.on_progress(decoded_bytes);
  }

  BlockStore& store_;
  const ReadOptions& options_;
  std::vector<BlockRead>& unread_blocks_;
  std::vector<std::byte> send_buffer_ =
      std::vector<std::byte>(kRingMessageBytes + kMaxBlockReadBytes + sizeof(Digest));
  std::vector<std::byte> receive_buffer_ = send_buffer_;
  std::exception_ptr error_;
};

/// Returns one set for each tensor that has a shared block. Two ranks' sets are equal only if they
/// describe the same file ranges and the same elements, because a format may number its files in
/// the order in which a rank opens them.
std::vector<BlockSet> find_block_sets(std::span<const BlockRead> blocks) {
  struct Summary {
    const BlockRead* last_block = nullptr;
    std::vector<int64_t> fields;
    int64_t byte_count = 0;
  };
  std::map<TensorId, Summary> summaries;
  for (const BlockRead& block : blocks) {
    if (block.is_shared) summaries.try_emplace(block.tensor);
  }
  for (const BlockRead& block : blocks) {
    const auto iterator = summaries.find(block.tensor);
    if (iterator == summaries.end()) continue;
    auto& [last_block, fields, byte_count] = iterator->second;
    if (last_block != nullptr && last_block->location() == block.location()) continue;
    last_block = &block;
    fields.insert(fields.end(), {block.file, block.offset, block.stored_size, block.begin});
    fields.append_range(block.box->offset);
    byte_count += block.stored_size;
  }
  std::vector<BlockSet> sets;
  for (const auto& [tensor, summary] : summaries) {
    const std::span fields(summary.fields);
    sets.push_back(
        {tensor, compute_digest(fields.data(), fields.size_bytes()).low, summary.byte_count});
  }
  return sets;
}

}  // namespace

std::vector<BlockRead> read_in_rings(std::span<const BlockRead> blocks, BlockStore& store,
                                     const ReadOptions& options) {
  // The buffers are allocated before the rings form, because afterwards no rank may drop out.
  std::vector<BlockRead> unread_blocks;
  RingReader reader(store, options, unread_blocks);
  const std::vector<Ring> rings = options.peers->form_rings(find_block_sets(blocks));

  std::map<TensorId, size_t> ring_indices;
  for (size_t i = 0; i < rings.size(); ++i) {
    for (const TensorId tensor : rings[i].tensors) ring_indices[tensor] = i;
  }
  std::vector<std::vector<BlockRead>> ring_blocks(rings.size());
  for (const BlockRead& block : blocks) {
    const auto ring = ring_indices.find(block.tensor);
    (ring != ring_indices.end() ? ring_blocks[ring->second] : unread_blocks).push_back(block);
  }
  for (size_t i = 0; i < rings.size(); ++i) reader.all_gather(rings[i], ring_blocks[i]);
  reader.throw_if_failed();
  return unread_blocks;
}

}  // namespace ckpt
