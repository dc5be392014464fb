// filter, analyze and analyze_logits.
#include <pybind11/stl.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "bindings/dispatch.h"
#include "bindings/logits.h"
#include "bindings/module.h"

namespace fastbdr {
namespace {

double parse_alpha(py::handle object) {
  const double alpha = PyFloat_AsDouble(object.ptr());
  if (alpha >= 0 && alpha <= 1) return alpha;
  PyErr_Clear();
  throw py::value_error(py::str("alpha must be a number from 0 to 1, got {!r}").format(object));
}

Bins parse_bins(py::handle count_object, py::handle range_object) {
  const py::ssize_t count = PyNumber_AsSsize_t(count_object.ptr(), nullptr);
  if (count < 1 || count > Bins::kMaxCount) {
    PyErr_Clear();
    throw py::value_error(py::str("bins must be an integer from 1 to {}, got {!r}")
                              .format(Bins::kMaxCount, count_object));
  }
  if (range_object.is_none()) return {static_cast<int>(count)};

  Array range(range_object, "range");
  if (range.size() == 2 && range.kind() != Array::Kind::kOther && range.device() == Array::kHost) {
    const double* bounds = range.read<double>(DType::kFloat64);
    const double step = (bounds[1] - bounds[0]) / static_cast<double>(count);
    if (step > 0 && std::isnormal(step))
      return {static_cast<int>(count), false, bounds[0], bounds[1]};
  }
  throw py::value_error(
      py::str("range must be a finite (low, high) with low < high, got {!r}").format(range_object));
}

struct ThresholdArguments {
  Array losses;
  std::optional<Array> mask;
  Array keep;
  ThresholdParams params;

  ThresholdArguments(py::handle losses_object, py::handle alpha, py::handle mask_object)
      : losses(losses_object, "losses"),
        mask(make_optional_array(mask_object, "mask", losses)),
        keep(losses.allocate(DType::kBool, losses.shape())) {
    const DType dtype = losses.get_float_dtype();
    if (losses.shape().empty()) {
      throw py::value_error(
          "losses must have one entry for each sample, got a scalar: compute it with "
          "reduction=\"none\"");
    }
    if (mask && !std::ranges::equal(mask->shape(), losses.shape())) {
      throw py::value_error(py::str("mask has shape {}, but losses has shape {}")
                                .format(to_tuple(mask->shape()), to_tuple(losses.shape())));
    }
    if (mask && mask->kind() == Array::Kind::kOther) mask->throw_dtype_error("booleans");
    params = {dtype,
              losses.read(dtype),
              losses.size(),
              mask ? mask->read<bool>(DType::kBool) : nullptr,
              parse_alpha(alpha),
              keep.write<bool>(DType::kBool)};
  }
};

// The statistics share two arrays, since each allocation costs as much as a small analysis.
struct AnalysisOutputs {
  static constexpr int64_t kSummarySize = sizeof(SummaryStats) / sizeof(double);
  static constexpr int64_t kCountsSize = sizeof(Counts) / sizeof(int64_t);

  Array indices, summary_and_edges, counts_and_histogram;
  AnalysisBuffers buffers;

  AnalysisOutputs(const Array& keep, Bins bins)
      : indices(keep.allocate(DType::kInt64, keep.size())),
        summary_and_edges(keep.allocate(DType::kFloat64, kSummarySize + bins.count + 1)),
        counts_and_histogram(keep.allocate(DType::kInt64, kCountsSize + bins.count)),
        buffers{bins,
                indices.write<int64_t>(DType::kInt64),
                summary_and_edges.write<SummaryStats>(DType::kFloat64),
                summary_and_edges.write<double>(DType::kFloat64) + kSummarySize,
                counts_and_histogram.write<Counts>(DType::kInt64),
                counts_and_histogram.write<int64_t>(DType::kInt64) + kCountsSize} {}

  py::tuple to_python(const py::object& losses, const Array& keep) const {
    return py::make_tuple(losses, keep.to_python(), indices.to_python(),
                          summary_and_edges.to_python(), counts_and_histogram.to_python());
  }
};

py::object filter(py::handle losses, py::handle alpha, py::handle mask) {
  const ThresholdArguments input(losses, alpha, mask);
  dispatch(&Backend::filter, input.losses, input.params);
  return input.keep.to_python();
}

py::tuple analyze(py::handle losses, py::handle alpha, py::handle bins, py::handle range,
                  py::handle mask) {
  const ThresholdArguments input(losses, alpha, mask);
  const AnalysisOutputs outputs(input.keep, parse_bins(bins, range));
  dispatch(&Backend::analyze, input.losses, input.params, outputs.buffers);
  return outputs.to_python(input.losses.to_python(), input.keep);
}

py::tuple analyze_logits(py::handle logits, py::handle target, py::handle alpha, py::handle bins,
                         py::handle range, int64_t ignore_index) {
  const LogitsArguments input(logits, target, py::none());
  const Array losses = input.logits.allocate(input.acc_dtype, input.target.shape());
  const Array keep = input.logits.allocate(DType::kBool, input.target.shape());
  const AnalysisOutputs outputs(keep, parse_bins(bins, range));
  // `keep` first holds the mask of the rows that are not ignored.
  bool* mask = keep.write<bool>(DType::kBool);
  const CrossEntropyParams loss = {.batch = input.batch,
                                   .ignore_index = ignore_index,
                                   .losses = losses.write(input.acc_dtype),
                                   .is_valid = mask};
  const ThresholdParams threshold = {.dtype = input.acc_dtype,
                                     .losses = loss.losses,
                                     .size = losses.size(),
                                     .mask = mask,
                                     .alpha = parse_alpha(alpha),
                                     .keep = mask};
  dispatch(&Backend::analyze_logits, input.logits, loss, threshold, outputs.buffers);
  return outputs.to_python(losses.to_python(), keep);
}

}  // namespace

void bind_threshold(py::module_& module) {
  module.def("filter", filter);
  module.def("analyze", analyze);
  module.def("analyze_logits", analyze_logits);
  module.attr("SUMMARY_SIZE") = AnalysisOutputs::kSummarySize;
  module.attr("COUNTS_SIZE") = AnalysisOutputs::kCountsSize;
}

}  // namespace fastbdr
