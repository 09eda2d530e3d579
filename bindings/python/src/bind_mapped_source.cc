// A Source that presents saved weights under a model's names and shapes.
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <deque>

#include "base/dtype_table.h"
#include "callbacks.h"
#include "device/transfer_worker.h"
#include "formats/nodes.h"
#include "module.h"
#include "state/training_directory.h"
#include "trees.h"

namespace ckpt::python {
namespace {

/// A flat dict whose tensors are assembled from the tensors of `base`, or computed in Python.
class MappedSource final : public InlineSource {
 public:
  /// A tensor of `base`, its offset in the assembled tensor, and for each of its dimensions the
  /// corresponding one of the assembled tensor. Its extent in the other dimensions is 1.
  using Region = std::tuple<TensorId, Dims, std::vector<size_t>>;

  explicit MappedSource(Source& base) : base_(base) {}

  /// `regions` must have one dtype, and cover `shape` exactly once.
  TensorId add_assembled(const Dims& shape, std::vector<Region> regions) {
    TensorInfo info = base_.tensor(std::get<TensorId>(regions.at(0)));
    info.shape = shape;
    tensors_.push_back({std::move(info), std::move(regions), {}});
    return std::ssize(tensors_) - 1;
  }

  /// Each read calls `compute`, which returns a contiguous CPU tensor of `dtype` and `shape`.
  TensorId add_computed(const std::string& dtype, const Dims& shape, nb::object compute) {
    tensors_.push_back({{find_dtype(dtype).value(), shape, {Device::host()}},
                        {},
                        share_object(std::move(compute))});
    return std::ssize(tensors_) - 1;
  }

  void add_entry(const nb::str& name, TensorId id) {
    tree_.add(Node::string(from_str(name)), Node::tensor(id));
  }

  [[nodiscard]] const SourceInfo& info() const override { return info_; }
  [[nodiscard]] const Node& tree() const override { return tree_; }
  [[nodiscard]] const TensorInfo& tensor(TensorId id) const override {
    return tensors_.at(id).info;
  }
  [[nodiscard]] int64_t chunk_count(TensorId /*id*/) const override { return 1; }

  void read(std::span<const Read> reads, const ReadOptions& options) override {
    std::vector<Read> base_reads;
    std::vector<const Read*> computed_reads;
    for (const Read& read : reads) {
      const MappedTensor& mapped = tensors_.at(read.tensor);
      for (const Region& region : mapped.regions) add_region_read(read, region, base_reads);
      if (mapped.compute && read.into.bytes() > 0) computed_reads.push_back(&read);
    }
    base_.read(base_reads, options);
    // The results of one conversion have consecutive ids, so it runs once.
    std::ranges::stable_sort(computed_reads, {}, &Read::tensor);
    for (const Read* read : computed_reads) copy_computed(*read, options);
  }

  std::vector<Error> verify(const ProgressCallback& on_progress) override {
    return base_.verify(on_progress);
  }

 private:
  struct MappedTensor {
    TensorInfo info;
    std::vector<Region> regions;
    SharedObject compute;
  };

  // Otherwise the planner would look for the weights below "model", as in a training directory.
  static SourceInfo make_flat_info(SourceInfo info) {
    if (is_training_format(info.format)) info.format = "safetensors";
    return info;
  }

  void add_region_read(const Read& read, const Region& region, std::vector<Read>& reads) const {
    const auto& [id, offset, dimensions] = region;
    Box box{offset, Dims(offset.size(), 1)};
    for (size_t i = 0; i < dimensions.size(); ++i) {
      box.shape.at(dimensions[i]) = base_.tensor(id).shape.at(i);
    }
    const std::optional<Box> overlap = intersect(box, read.into.box);
    if (!overlap) return;
    View view = read.into.slice(*overlap);
    view.box = {};
    view.strides.clear();
    for (const size_t dim : dimensions) {
      view.box.offset.push_back(overlap->offset[dim] - offset[dim]);
      view.box.shape.push_back(overlap->shape[dim]);
      view.strides.push_back(read.into.strides[dim]);
    }
    reads.push_back({id, std::move(view), read.name, read.replicated});
  }

  void copy_computed(const Read& read, const ReadOptions& options) const {
    const MappedTensor& mapped = tensors_[read.tensor];
    SharedObject result;
    const auto address = call_python<ConvertedExceptions::kLibraryErrors>([&] {
      result = share_object((*mapped.compute)());
      return nb::cast<uintptr_t>(result->attr("data_ptr")());
    });
    const View values = View::make_dense(reinterpret_cast<void*>(address),
                                         Box::from_shape(mapped.info.shape), mapped.info.dtype.size)
                            .slice(read.into.box);
    run_transfers(1, {read.into.device}, options.streams, options.on_progress,
                  [&](size_t /*task*/, TransferWorker& worker) { worker.copy(values, read.into); });
  }

  Source& base_;
  SourceInfo info_ = make_flat_info(base_.info());
  Node tree_ = Node::dict();
  std::deque<MappedTensor> tensors_;
};

// Returns the tensor ids by name of the weights that from_pretrained() reads, or None unless they
// are a flat dict of tensors in a format other than the native one.
nb::object find_weights(const Source& source) {
  if (source.info().format == "ckpt") return nb::none();
  const Node* weights = &source.tree();
  if (is_training_format(source.info().format)) {
    const Node* saved_model = weights->find(training_key::kSavedModel);
    weights = saved_model != nullptr ? saved_model : weights->find(training_key::kModel);
  }
  if (weights == nullptr || weights->unwrap_objects().kind != Kind::kDict) return nb::none();
  const std::vector<Node>& entries = weights->unwrap_objects().children;
  nb::dict ids;
  for (size_t i = 0; i < entries.size(); i += 2) {
    if (entries[i].kind == Kind::kAttribute) continue;
    if (entries[i].kind != Kind::kString || entries[i + 1].kind != Kind::kTensor) return nb::none();
    ids[to_str(entries[i].text)] = entries[i + 1].number;
  }
  return ids;
}

}  // namespace

void bind_mapped_source(nb::module_& m) {
  nb::class_<MappedSource, Source>(m, "MappedSource")
      .def(nb::init<Source&>(), nb::keep_alive<1, 2>())
      .def("add_assembled", &MappedSource::add_assembled)
      .def("add_computed", &MappedSource::add_computed)
      .def("add_entry", &MappedSource::add_entry);
  m.def("find_weights", find_weights);
}

}  // namespace ckpt::python
