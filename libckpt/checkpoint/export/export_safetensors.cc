// The planning rounds of a native save merge the ranks' trees, compare their replicas, and choose
// one holder for each box. Rank 0 then lays out the files, and each rank receives the tensors of
// its files from their holders while it writes them.
#include "checkpoint/export/export_safetensors.h"

#include <algorithm>
#include <utility>

#include "base/strings.h"
#include "base/throw_error.h"
#include "checkpoint/convert/edited_source.h"
#include "checkpoint/convert/state_source.h"
#include "checkpoint/export/redistribution.h"
#include "checkpoint/save_leader.h"
#include "checkpoint/save_rounds.h"
#include "formats/file_plan.h"
#include "formats/safetensors/safetensors.h"
#include "planning/save/part_plan.h"
#include "storage/file_bytes.h"

namespace ckpt {
namespace {

bool contains_tensor(const Node& node) {
  return node.kind == Kind::kTensor || std::ranges::any_of(node.children, contains_tensor);
}

Dims parse_dims(const Node& list) {
  Dims dims;
  for (const Node& item : list.children) dims.push_back(item.number);
  return dims;
}

/// Rank 0's reply to one rank.
struct ExportAssignment {
  std::string transaction_token;                 // Empty if rank 0 writes the only file.
  std::vector<SafetensorsLayout::File> files{};  // Without `tensors`.
  Redistribution redistribution{};               // Without this rank's memory.

  /// `encoded_streams` is the result of encode_streams(), which is the same for all ranks.
  [[nodiscard]] std::string encode_message(const std::string& encoded_streams) const {
    Node file_nodes = Node::list();
    for (const SafetensorsLayout::File& file : files) {
      file_nodes.children.push_back(
          Node::list({make_bytes_node(file.name), make_bytes_node(file.header),
                      Node::integer(file.data_bytes)}));
    }
    Node location_nodes = Node::list();
    for (const auto& [id, locations] : redistribution.locations) {
      for (const auto& [rank, box] : locations) {
        location_nodes.children.push_back(
            Node::list({Node::integer(id), Node::integer(rank), make_shape_node(box.offset),
                        make_shape_node(box.shape)}));
      }
    }
    return encode_tree(Node::list({make_bytes_node(transaction_token), std::move(file_nodes),
                                   std::move(location_nodes), make_bytes_node(encoded_streams)}));
  }

  static std::string encode_streams(const SafetensorsLayout& layout, const Manifest& manifest,
                                    int rank_count) {
    Node streams = Node::list(std::vector(rank_count, Node::list()));
    for (const SafetensorsLayout::File& file : layout.files) {
      for (const auto& [id, name] : file.tensors) {
        const TensorInfo& info = manifest.tensors[id];
        streams.children[file.writer].children.push_back(Node::list(
            {Node::integer(id), Node::integer(info.dtype.size), make_shape_node(info.shape)}));
      }
    }
    return encode_tree(streams);
  }

  static ExportAssignment decode_message(std::string_view message) {
    const std::vector<Node> fields = decode_tree(message).children;
    ExportAssignment result{fields.at(0).text};
    for (const Node& file : fields.at(1).children) {
      const std::vector<Node>& items = file.children;
      result.files.push_back({items.at(0).text, items.at(1).text, items.at(2).number});
    }
    for (const Node& location : fields.at(2).children) {
      const std::vector<Node>& items = location.children;
      result.redistribution.locations[items.at(0).number].push_back(
          {static_cast<int>(items.at(1).number),
           {parse_dims(items.at(2)), parse_dims(items.at(3))}});
    }
    const Node streams = decode_tree(fields.at(3).text);
    for (const Node& stream : streams.children) {
      auto& tensors = result.redistribution.tensors_by_rank.emplace_back();
      for (const Node& tensor : stream.children) {
        const std::vector<Node>& items = tensor.children;
        tensors.push_back(
            {items.at(0).number, static_cast<int>(items.at(1).number), parse_dims(items.at(2))});
      }
    }
    return result;
  }

  static Node make_bytes_node(const std::string& bytes) { return {Kind::kBytes, 0, bytes}; }
};

// Returns the merged state with per-rank values inline and tensors without views, or nullopt if it
// cannot be exported. Each of `messages` is a rank's per-rank values by slot, or empty.
std::optional<State> build_merged_state(const Manifest& manifest,
                                        const std::vector<std::string>& messages) {
  if (std::ranges::any_of(messages, &std::string::empty)) return std::nullopt;
  std::vector<Node> values_by_rank;
  values_by_rank.reserve(messages.size());
  for (const std::string& message : messages) values_by_rank.push_back(decode_tree(message));
  State merged{.tree = manifest.tree, .tensors = {}, .streams = {}};
  bool has_per_rank_tensor = false;
  for_each_node(Kind::kByRank, merged.tree, [&](Node& node) {
    has_per_rank_tensor |= contains_tensor(node);
    const Node slot = Node::integer(std::exchange(node.number, 0));
    if (!node.children.empty()) return;
    for (const Node& values : values_by_rank) {
      const Node* value = values.find(slot);
      node.children.push_back(value != nullptr ? *value : kNoValue);
    }
  });
  if (has_per_rank_tensor) return std::nullopt;
  for (const TensorInfo& info : manifest.tensors) merged.tensors.push_back({info, {}});
  return merged;
}

std::vector<std::string> assign_files(const SafetensorsLayout& layout, const Manifest& manifest,
                                      const WriteTransaction& transaction, int rank_count) {
  std::vector assignments(rank_count,
                          ExportAssignment{layout.index.empty() ? "" : transaction.get_token()});
  for (const SafetensorsLayout::File& file : layout.files) {
    ExportAssignment& assignment = assignments[file.writer];
    assignment.files.push_back({file.name, file.header, file.data_bytes});
    for (const auto& [id, name] : file.tensors) {
      const auto [locations, is_new] = assignment.redistribution.locations.try_emplace(id);
      if (!is_new) continue;  // Another name of a tied tensor.
      for (const auto& [box, page] :
           find_intersecting(manifest.layout(id), Box::from_shape(manifest.tensors[id].shape))) {
        // The inverse of get_page_index().
        locations->second.push_back({static_cast<int>(page) % rank_count, box});
      }
    }
  }
  const std::string streams = ExportAssignment::encode_streams(layout, manifest, rank_count);
  std::vector<std::string> replies;
  replies.reserve(assignments.size());
  for (const ExportAssignment& assignment : assignments) {
    replies.push_back(assignment.encode_message(streams));
  }
  return replies;
}

// Includes all ranks' files in `transaction`. Returns the first that is absent or incomplete.
const SafetensorsLayout::File* add_remote_files(const SafetensorsLayout& layout,
                                                WriteTransaction& transaction) {
  const SafetensorsLayout::File* incomplete = nullptr;
  for (const SafetensorsLayout::File& file : layout.files) {
    if (!transaction.add_remote_file(file.name, std::ssize(file.header) + file.data_bytes) &&
        incomplete == nullptr) {
      incomplete = &file;
    }
  }
  return incomplete;
}

void write_assigned_files(const ExportAssignment& assignment, WriteTransaction& transaction,
                          const StreamReader& read_stream, const ProgressCallback& on_progress) {
  const State empty_state;
  StateSource unused_source(empty_state);
  int64_t stream_offset = 0;
  for (const SafetensorsLayout::File& file : assignment.files) {
    FilePlan plan;
    plan.add_bytes(file.header);
    plan.add_produced(file.data_bytes, [&](int64_t offset, std::span<std::byte> buffer) {
      read_stream(stream_offset + offset, buffer);
    });
    plan.write(*(assignment.transaction_token.empty() ? transaction.create_index_file(file.name)
                                                      : transaction.create_file(file.name)),
               unused_source, on_progress);
    stream_offset += file.data_bytes;
  }
}

}  // namespace

bool try_export_safetensors(const State& state, const Path& path, const FormatSaveOptions& options,
                            WriteTransaction* transaction, Coordinator& coordinator,
                            Storage& storage) {
  const int rank_count = coordinator.size();
  SaveLeader leader;
  const PartPlan part = plan_rank_writes(state, leader, coordinator);
  const Node& rank_values = part.pages[static_cast<int>(Section::kPerRank)].values;
  const bool can_export =
      (options.transport != nullptr || rank_count == 1) && !contains_tensor(rank_values);

  SafetensorsLayout layout;  // Only on rank 0.
  const std::string reply = coordinator.exchange(
      can_export ? encode_tree(rank_values) : "", [&](const std::vector<std::string>& messages) {
        std::optional<State> merged = build_merged_state(leader.manifest(), messages);
        if (!merged) return std::vector<std::string>(1);
        if (options.drop_tied) drop_tied_names(merged->tree);
        StateSource source(*merged, rank_count);
        layout = plan_safetensors(source, *transaction, {options.max_shard_bytes}, rank_count);
        // Object storage lists the names in one journal, which concurrent ranks must not extend.
        // Its files are not staged, so an abort on rank 0 must also know them.
        if (!layout.index.empty() && !transaction->path().is_absolute()) {
          add_remote_files(layout, *transaction);
        }
        return assign_files(layout, leader.manifest(), *transaction, rank_count);
      });
  if (reply.empty()) return false;

  ExportAssignment assignment = ExportAssignment::decode_message(reply);
  Redistribution redistribution = std::move(assignment.redistribution);
  redistribution.device_streams = state.streams;
  for (size_t index = 0; index < part.views.size(); ++index) {
    redistribution.local_shards[part.view_stored_ids[index]].push_back(part.views[index]);
  }
  std::unique_ptr<WriteTransaction> joined;
  if (transaction == nullptr && !assignment.files.empty()) {
    joined = storage.join_transaction(resolve_path(path), assignment.transaction_token);
    transaction = joined.get();
  }
  redistribute_shards(
      std::move(redistribution),
      [&](const StreamReader& read_stream, const ProgressCallback& on_progress) {
        if (transaction == nullptr) return;
        write_assigned_files(assignment, *transaction, read_stream, on_progress);
      },
      options.transport, coordinator);

  coordinator.exchange({}, [&](const std::vector<std::string>& /*messages*/) {
    if (layout.index.empty()) return std::vector<std::string>(1);
    if (const SafetensorsLayout::File* file = add_remote_files(layout, *transaction)) {
      throw_error(ErrorCode::kIo,
                  "rank 0 does not see all of {}, which rank {} wrote for {}. The path must be on "
                  "storage that all ranks share.",
                  quote_string(file->name), file->writer, quote_string(path.native()));
    }
    write_and_close(*transaction->create_index_file(std::string(kSafetensorsIndexName)),
                    layout.index);
    return std::vector<std::string>(1);
  });
  return true;
}

}  // namespace ckpt
