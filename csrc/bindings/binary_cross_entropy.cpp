// Binary cross-entropy with logits.
#include <pybind11/stl.h>

#include <algorithm>
#include <stdexcept>

#include "bindings/dispatch.h"
#include "bindings/loss_options.h"
#include "bindings/module.h"
#include "bindings/sample_table.h"

namespace fastbdr {
namespace {

// Broadcasts `array` to `shape`, which is [batch] or [batch, labels]. Copies it to convert it.
StridedMatrix broadcast_to(Array& array, DType dtype, Shape shape) {
  if (array.kind() == Array::Kind::kOther) array.throw_dtype_error("real numbers");
  if (!array.has_dtype(dtype)) array.ensure_contiguous(dtype);
  const int dim_count = static_cast<int>(array.shape().size());
  const int skipped_count = static_cast<int>(shape.size()) - dim_count;
  int64_t strides[2] = {0, 0};
  for (int dim = 0; dim < dim_count; ++dim) {
    const int64_t size = array.shape()[dim];
    if (skipped_count < 0 || (size != 1 && size != shape[skipped_count + dim])) {
      // torch raises RuntimeError here too.
      throw std::runtime_error(py::str("{} must broadcast to the input's shape {}, got shape {}")
                                   .format(array.name(), to_tuple(shape), to_tuple(array.shape())));
    }
    if (size != 1) strides[skipped_count + dim] = array.get_stride(dim);
  }
  return {array.data(), strides[0], strides[1]};
}

// Returns (loss, gradient, sample weights, packed RowStats), with None for what `outputs` does not
// request. With a table, it takes the sample weights from there and stores the statistics there.
py::tuple compute_loss(py::handle logits_object, py::handle target_object, py::handle weight_object,
                       py::handle pos_weight_object, py::handle sample_weight_object,
                       py::handle reduction_name, const std::optional<py::tuple>& table_arguments,
                       int outputs) {
  const Reduction reduction = parse_reduction(reduction_name);
  Array logits(logits_object, "input"), target(target_object, "target");
  target.check_same_device(logits);
  const DType dtype = logits.get_float_dtype(), acc_dtype = get_acc_dtype(dtype);
  if (!logits.has_dtype(dtype)) logits.ensure_contiguous(dtype);
  const Shape shape = logits.shape();
  if (shape.empty() || shape.size() > 2 || !std::ranges::equal(shape, target.shape())) {
    throw py::value_error(
        py::str("input and target must have one shape, [batch] or [batch, labels], got {} and {}")
            .format(to_tuple(shape), to_tuple(target.shape())));
  }
  const int64_t row_count = shape[0], label_count = shape.size() == 2 ? shape[1] : 1;
  if (label_count > SampleTableView::kMaxCount / 2) {
    throw py::value_error(py::str("input has {} labels; the limit is {}")
                              .format(label_count, SampleTableView::kMaxCount / 2));
  }
  BinaryCrossEntropyParams params = {.dtype = dtype,
                                     .row_count = row_count,
                                     .label_count = label_count,
                                     .is_mean = reduction == Reduction::kMean,
                                     .logits = broadcast_to(logits, dtype, shape),
                                     .target = broadcast_to(target, acc_dtype, shape)};
  auto weight = make_optional_array(weight_object, "weight", logits);
  if (weight) params.weight = broadcast_to(*weight, acc_dtype, shape);
  auto pos_weight = make_optional_array(pos_weight_object, "pos_weight", logits);
  if (pos_weight) params.pos_weight = broadcast_to(*pos_weight, acc_dtype, shape);
  auto sample_weight = make_optional_array(sample_weight_object, "sample_weight", logits);
  if (sample_weight) params.sample_weight = read_sample_weight(*sample_weight, row_count);
  std::optional<SampleTableArguments> table;
  if (table_arguments) {
    table.emplace(*table_arguments).check_batch(logits, row_count);
    params.table = table->view;
  }

  const bool is_reduced = reduction != Reduction::kNone;
  const Array loss = logits.allocate(acc_dtype, is_reduced ? Shape{} : shape);
  (is_reduced ? params.reduced_loss : params.losses) = loss.write(acc_dtype);
  std::optional<Array> gradient, stats;
  if (outputs & kSaveForBackward) {
    params.gradient = gradient.emplace(logits.allocate(acc_dtype, shape)).write(acc_dtype);
    if (table) {
      sample_weight = logits.allocate(DType::kFloat32, row_count);
      params.sample_weight = nullptr;
      params.table_weights = sample_weight->write<float>(DType::kFloat32);
    }
  }
  if (outputs & kReturnStats || table) stats = allocate_row_stats(logits, row_count, params.stats);

  dispatch(&Backend::binary_cross_entropy, logits, params);
  return py::make_tuple(loss.to_python(), gradient ? gradient->to_python() : py::none(),
                        gradient && sample_weight ? sample_weight->to_python() : py::none(),
                        outputs & kReturnStats ? stats->to_python() : py::none());
}

}  // namespace

void bind_binary_cross_entropy(py::module_& module) {
  module.def("binary_cross_entropy", compute_loss);
}

}  // namespace fastbdr
