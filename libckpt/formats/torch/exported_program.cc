#include "formats/torch/torch_source.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/strings.h"
#include "formats/json.h"
#include "formats/torch/decoder.h"

namespace ckpt::torch_format {
namespace {

// Up to PyTorch 2.7, the archive holds the state dict as one torch.save file of this name.
constexpr std::string_view kOldStateDictName = "serialized_state_dict.pt";
// Later ones have "<root>/data/weights/<program>.pt", or a JSON table of raw storages.
constexpr std::string_view kFormatRecordName = "archive_format";
constexpr std::string_view kWeightsDirectory = "data/weights/";
constexpr std::string_view kWeightTableSuffix = "_weights_config.json";
constexpr int kMaxWeightTableDepth = 16;
constexpr int64_t kStridedLayout = 7;

// The enumeration ScalarType of torch._export.serde.schema.
constexpr auto kSchemaDtypes = std::to_array<std::pair<int, std::string_view>>({
    {1, "uint8"},
    {2, "int8"},
    {3, "int16"},
    {4, "int32"},
    {5, "int64"},
    {6, "float16"},
    {7, "float32"},
    {8, "float64"},
    {9, "complex32"},
    {10, "complex64"},
    {11, "complex128"},
    {12, "bool"},
    {13, "bfloat16"},
    {28, "uint16"},
    {29, "float8_e4m3fn"},
    {30, "float8_e5m2"},
    {31, "float8_e4m3fnuz"},
    {32, "float8_e5m2fnuz"},
    {33, "float8_e8m0fnu"},
    {34, "uint32"},
    {35, "uint64"},
});

// The directory that holds all records, with its slash.
std::optional<std::string> find_archive_root(const ZipReader& zip) {
  for (const ZipEntry& entry : zip.entries()) {
    const size_t root_size = entry.name.find('/') + 1;
    if (entry.name.substr(root_size) == kFormatRecordName) return entry.name.substr(0, root_size);
  }
  return std::nullopt;
}

const Node& get_json_field(const Node& object, std::string_view name, Kind kind) {
  const Node* field = object.find(name);
  if (field == nullptr || field->kind != kind) {
    throw_malformed_file(
        fmt::format("invalid field {} in its table of weights", quote_string(name)));
  }
  return *field;
}

int64_t get_static_integer(const Node& symbolic_integer) {
  return get_json_field(symbolic_integer, "as_int", Kind::kInt).number;
}

Dims get_static_integers(const Node& object, std::string_view name) {
  Dims integers;
  for (const Node& item : get_json_field(object, name, Kind::kList).children) {
    integers.push_back(get_static_integer(item));
  }
  return integers;
}

PickledTensor parse_tensor_metadata(const Node& metadata, const std::string& name) {
  const int64_t code = get_json_field(metadata, "dtype", Kind::kInt).number;
  const auto* row = std::ranges::find(kSchemaDtypes, code, [](const auto& r) { return r.first; });
  const std::optional<DType> dtype =
      row != kSchemaDtypes.end() ? find_dtype(row->second) : std::nullopt;
  if (!dtype)
    throw_parse_error(ErrorCode::kVersion, "has {} in the unknown dtype {}", quote_string(name),
                      code);
  if (get_json_field(metadata, "layout", Kind::kInt).number != kStridedLayout) {
    throw_parse_error(ErrorCode::kInvalid, "is a torch.export archive in which {} is not dense",
                      quote_string(name));
  }
  PickledTensor tensor{{},
                       *dtype,
                       get_static_integers(metadata, "sizes"),
                       get_static_integers(metadata, "strides"),
                       get_static_integer(get_json_field(metadata, "storage_offset", Kind::kDict))};
  require(tensor.shape.size() == tensor.strides.size(), "invalid tensor shape");
  const Node& device = get_json_field(metadata, "device", Kind::kDict);
  const Node* index = device.find("index");
  tensor.storage.device =
      parse_location_tag(fmt::format("{}:{}", get_json_field(device, "type", Kind::kString).text,
                                     index != nullptr ? index->number : 0));
  return tensor;
}

class ExportedProgramSource final : public TorchSource {
 public:
  ExportedProgramSource(const PathProbe& probe, ZipReader zip)
      : TorchSource(probe, "pt2"), zip_(std::move(zip)) {
    zip_.attach(blobs());
    Node tree = zip_.contains(kOldStateDictName) ? decode_nested_file(kOldStateDictName, {})
                                                 : read_state_dicts();
    for (size_t i = 0; i < zip_.entries().size(); ++i)
      zip_.get_entry_blob(i);  // verify() checks every blob.
    allocation_limit_.charge_for_names(tree);
    finish(std::move(tree));
  }

  void retag(const Retags& /*retags*/, WriteTransaction& /*output*/,
             const ProgressCallback& /*on_progress*/) override {
    throw pickle::ParseError(ErrorCode::kInvalid,
                             "is a torch.export archive, whose graph also specifies devices",
                             "Use torch.export.passes.move_to_device_pass, or convert it first.");
  }

 private:
  Node read_state_dicts() {
    const std::string directory = find_archive_root(zip_).value().append(kWeightsDirectory);
    Node programs = Node::dict();
    for (const ZipEntry& entry : zip_.entries()) {
      if (!entry.name.starts_with(directory)) continue;
      const std::string_view name = std::string_view(entry.name).substr(directory.size());
      if (name.ends_with(kWeightTableSuffix)) {
        programs.add(Node::string(name.substr(0, name.size() - kWeightTableSuffix.size())),
                     read_weight_table(entry.name, directory));
      } else if (name.ends_with(".pt")) {
        programs.add(Node::string(name.substr(0, name.rfind('.'))),
                     decode_nested_file(entry.name, {}));
      }
    }
    if (programs.children.empty()) {
      throw_parse_error(
          ErrorCode::kInvalid,
          "is a PT2 archive without an exported program's state dict, such as an AOTInductor "
          "package");
    }
    return std::move(programs.children.size() == 2 ? programs.children[1] : programs);
  }

  Node read_weight_table(const std::string& record, const std::string& directory) {
    const std::string text = zip_.read(record);
    allocation_limit_.add_allowance(text.size());
    Node table;
    try {
      table = parse_json(text, kMaxWeightTableDepth);
    } catch (const Error& error) {
      throw_parse_error(error.code(), "has a table of weights that {}", error.what());
    }
    const std::vector<Node>& entries = get_json_field(table, "config", Kind::kDict).children;
    Node state_dict = Node::dict();
    for (size_t i = 0; i < entries.size(); i += 2) {
      const std::string& name = entries[i].text;
      const Node& entry = entries[i + 1];
      const std::string payload =
          directory + get_json_field(entry, "path_name", Kind::kString).text;
      const bool is_pickled = get_json_field(entry, "use_pickle", Kind::kBool).number != 0;
      state_dict.add(entries[i], is_pickled ? decode_nested_file(payload, name)
                                            : add_raw_tensor(entry, payload, name));
    }
    return state_dict;
  }

  Node add_raw_tensor(const Node& entry, const std::string& record, const std::string& name) {
    const Node& metadata = get_json_field(entry, "tensor_meta", Kind::kDict);
    PickledTensor tensor = parse_tensor_metadata(metadata, name);
    if (get_json_field(entry, "is_param", Kind::kBool).number != 0) {
      const bool requires_grad = get_json_field(metadata, "requires_grad", Kind::kBool).number != 0;
      tensor.presented_as = requires_grad ? "parameter" : "frozen_parameter";
    }
    if (blobs()[zip_.blob(record)].size == 0 && !std::ranges::contains(tensor.shape, 0)) {
      throw_parse_error(ErrorCode::kInvalid,
                        "was exported from fake or meta tensors: it has no data for {}",
                        quote_string(name));
    }
    tensor.storage.key = record;
    return raw_decoder_.add_tensor(tensor, name);
  }

  // A record that is itself a torch.save file.
  Node decode_nested_file(std::string_view record, const std::string& name) {
    Blob range = blobs()[zip_.blob(record)];
    if (range.deflated_size >= 0) {
      range = {0, 0, range.size, range.name};
      range.memory = make_memory_file(std::make_shared<const std::string>(zip_.read(record)));
    }
    ZipReader nested(blobs(), range);
    allocation_limit_.charge(nested.entries().size() * sizeof(Blob));
    Graph graph;
    const Value& root = *read_pickle(nested.read("data.pkl"), graph, allocation_limit_);
    return Decoder(*this, allocation_limit_, nested.storages("data/")).decode(root, name);
  }

  ZipReader zip_;
  AllocationLimit allocation_limit_;
  Decoder raw_decoder_{
      *this, allocation_limit_, {[this](const std::string& key) { return zip_.blob(key); }}};
};

}  // namespace

bool is_exported_program(const ZipReader& zip) {
  return zip.contains(kOldStateDictName) || find_archive_root(zip).has_value();
}

std::unique_ptr<TorchSource> open_exported_program(const PathProbe& probe, ZipReader zip) {
  return std::make_unique<ExportedProgramSource>(probe, std::move(zip));
}

}  // namespace ckpt::torch_format
