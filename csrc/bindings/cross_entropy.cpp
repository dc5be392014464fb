// The forward and backward passes of cross-entropy.
#include <pybind11/stl.h>

#include <algorithm>

#include "bindings/dispatch.h"
#include "bindings/logits.h"
#include "bindings/loss_options.h"
#include "bindings/module.h"
#include "bindings/sample_table.h"

namespace fastbdr {
namespace {

constexpr int kCoefficientCount = GradCoefficients<float>::kFieldCount;

int64_t get_saved_size(const LogitsBatch& batch) { return kCoefficientCount * batch.row_count + 1; }

// Returns (loss, saved, packed RowStats), with None for what `outputs` does not request. With a
// table, it takes the sample weights from there and stores the statistics there. `position_mask` is
// None, or the margin thresholds and a bool for each sample weight that enables them.
py::tuple forward(py::handle logits, py::handle target, py::handle weight,
                  py::handle sample_weight_object, int64_t ignore_index, py::handle reduction_name,
                  double label_smoothing, const std::optional<py::tuple>& table_arguments,
                  int outputs, py::handle position_mask) {
  const Reduction reduction = parse_reduction(reduction_name);
  if (!(label_smoothing >= 0 && label_smoothing <= 1)) {
    throw py::value_error(
        py::str("label_smoothing must be from 0 to 1, got {}").format(label_smoothing));
  }
  const LogitsArguments input(logits, target, weight);
  const int64_t row_count = input.batch.row_count;
  CrossEntropyParams params = {.batch = input.batch,
                               .ignore_index = ignore_index,
                               .label_smoothing = label_smoothing,
                               .is_mean = reduction == Reduction::kMean};

  auto sample_weight = make_optional_array(sample_weight_object, "sample_weight", input.logits);
  if (sample_weight) {
    const int64_t batch_size = input.target.shape().empty() ? 1 : input.target.shape()[0];
    const bool is_per_row = std::ranges::equal(sample_weight->shape(), input.target.shape());
    params.sample_weight = is_per_row ? sample_weight->read<float>(DType::kFloat32)
                                      : read_sample_weight(*sample_weight, batch_size);
    params.rows_per_sample = row_count / max(sample_weight->size(), int64_t{1});
  }
  std::optional<Array> thresholds, is_maskable;
  if (!position_mask.is_none()) {
    const int64_t class_count = input.batch.class_count;
    thresholds.emplace(py::object(position_mask[py::int_(0)]), "the margin thresholds")
        .check_same_device(input.logits);
    is_maskable.emplace(py::object(position_mask[py::int_(1)]), "is_maskable")
        .check_same_device(input.logits);
    if (!(outputs & kReturnStats) || !sample_weight ||
        is_maskable->size() != sample_weight->size() ||
        thresholds->size() != class_count * class_count) {
      throw py::value_error(
          py::str("position_mask requires RETURN_STATS, {0} x {0} thresholds and a bool for each "
                  "sample weight, got shapes {1} and {2}")
              .format(class_count, to_tuple(thresholds->shape()), to_tuple(is_maskable->shape())));
    }
    params.margin_thresholds = {thresholds->read<float>(DType::kFloat32), class_count};
    params.is_maskable = is_maskable->read<bool>(DType::kBool);
  }
  std::optional<SampleTableArguments> table;
  if (table_arguments) {
    table.emplace(*table_arguments).check_batch(input.logits, row_count);
    params.table = table->view;
  }

  const bool is_reduced = reduction != Reduction::kNone;
  const Array loss =
      input.logits.allocate(input.acc_dtype, is_reduced ? Shape{} : input.target.shape());
  (is_reduced ? params.reduced_loss : params.losses) = loss.write(input.acc_dtype);
  std::optional<Array> saved, stats;
  if (outputs & kSaveForBackward) {
    saved = input.logits.allocate(input.acc_dtype, get_saved_size(input.batch));
    params.saved = saved->write(input.acc_dtype);
  }
  if (outputs & kReturnStats || table)
    stats = allocate_row_stats(input.logits, row_count, params.stats);

  dispatch(&Backend::cross_entropy_forward, input.logits, params);
  return py::make_tuple(loss.to_python(), saved ? saved->to_python() : py::none(),
                        outputs & kReturnStats ? stats->to_python() : py::none());
}

// With `kIsInPlace`, the gradient replaces the logits, which must be contiguous.
template <bool kIsInPlace>
py::object backward(py::handle grad_output_object, py::handle logits, py::handle target,
                    py::handle weight, py::handle saved_object) {
  LogitsArguments input(logits, target, weight);
  const LogitsBatch& batch = input.batch;
  Array grad_output(grad_output_object, "grad_output"), saved(saved_object, "saved");
  grad_output.check_same_device(input.logits);
  saved.check_same_device(input.logits);
  if (saved.size() != get_saved_size(batch) ||
      (grad_output.size() != 1 && grad_output.size() != batch.row_count)) {
    throw py::value_error(
        py::str("grad_output has shape {} and saved has shape {}, which do not "
                "match a forward pass over {} rows")
            .format(to_tuple(grad_output.shape()), to_tuple(saved.shape()), batch.row_count));
  }
  Array grad_logits = kIsInPlace ? Array(logits, "logits") : input.logits.empty_like();
  if (kIsInPlace) grad_logits.write(batch.dtype);
  std::optional<LogitsLayout> grad_layout = find_layout(grad_logits, batch.dtype);
  // The dimension order of expanded logits is ambiguous, so that of the gradient can differ.
  if (!grad_layout || (grad_layout->class_stride == 1) != (batch.layout.class_stride == 1)) {
    input.make_logits_contiguous();
    grad_logits = input.logits.empty_like();
    grad_layout = batch.layout;
  }
  const CrossEntropyBackwardParams params = {.batch = batch,
                                             .saved = saved.read(input.acc_dtype),
                                             .grad_output = grad_output.read(input.acc_dtype),
                                             .is_grad_output_per_row = grad_output.size() != 1,
                                             .grad_logits = grad_logits.data(),
                                             .grad_layout = *grad_layout};
  dispatch(&Backend::cross_entropy_backward, input.logits, params);
  return grad_logits.to_python();
}

}  // namespace

void bind_cross_entropy(py::module_& module) {
  using namespace py::literals;
  module.def("cross_entropy_forward", forward, "logits"_a, "target"_a, "weight"_a,
             "sample_weight"_a, "ignore_index"_a, "reduction"_a, "label_smoothing"_a, "table"_a,
             "outputs"_a, "position_mask"_a = py::none());
  module.def("cross_entropy_backward", backward<false>);
  module.def("cross_entropy_backward_in_place", backward<true>);
  module.attr("GRAD_COEFFICIENT_COUNT") = kCoefficientCount;
}

}  // namespace fastbdr
