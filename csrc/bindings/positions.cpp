// The recording of a batch's positions.
#include <pybind11/stl.h>

#include <array>
#include <cstddef>

#include "bindings/dispatch.h"
#include "bindings/module.h"

namespace fastbdr {
namespace {

constexpr int64_t kEntrySize = sizeof(SamplePositions) / sizeof(int32_t);
constexpr int64_t kRowsPerPart = 8192, kMaxPartCount = 64;

void check_size(const Array& array, int64_t expected) {
  if (array.size() == expected) return;
  throw py::value_error(py::str("{} must have {} elements, got shape {}")
                            .format(array.name(), expected, to_tuple(array.shape())));
}

// Returns each sample's mean loss. `segments` is empty or (ids, bounds), and `counters` is empty or
// (histogram, margin thresholds).
py::object record_positions(py::handle table_object, py::handle index_object,
                            py::handle stats_object,
                            const std::array<int32_t, SamplePositions::kMaxDims>& shape,
                            const py::list& segments, const py::list& counters) {
  const Array table(table_object, "the position table");
  const auto make_array = [&](py::object object, const char* name) {
    Array array(object, name);
    array.check_same_device(table);
    return array;
  };
  Array index = make_array(py::reinterpret_borrow<py::object>(index_object), "index");
  Array stats = make_array(py::reinterpret_borrow<py::object>(stats_object), "the statistics");
  const int64_t row_count = stats.size() / RowStatsView::kFieldCount, batch_size = index.size();
  if (row_count > INT32_MAX) {
    throw py::value_error(
        py::str("the batch has {} positions; the limit is {}").format(row_count, INT32_MAX));
  }
  auto* packed = const_cast<int32_t*>(stats.read<int32_t>(DType::kInt32));
  PositionParams params = {.stats = RowStatsView::unpack(packed, row_count),
                           .row_count = row_count,
                           .index = index.read<int64_t>(DType::kInt64),
                           .batch_size = batch_size,
                           .shape = {shape[0], shape[1], shape[2]},
                           .table = table.write<SamplePositions>(DType::kInt32),
                           .sample_count = table.size() / kEntrySize};

  std::optional<Array> ids, bounds, histogram, thresholds;
  if (!segments.empty()) {
    check_size(ids.emplace(make_array(segments[0], "segment_ids")), row_count);
    check_size(bounds.emplace(make_array(segments[1], "the segment bounds")), 2 * batch_size);
    params.segment_ids = ids->read<int64_t>(DType::kInt64);
    params.segment_bounds = bounds->read<int64_t>(DType::kInt64);
  }
  if (!counters.empty()) {
    histogram.emplace(make_array(counters[0], "the histogram"));
    thresholds.emplace(make_array(counters[1], "the margin thresholds"));
    const int64_t class_count = thresholds->shape().empty() ? 0 : thresholds->shape()[0];
    check_size(*thresholds, class_count * class_count);
    check_size(*histogram, PositionHistogram::get_size(class_count));
    params.histogram = histogram->write<int64_t>(DType::kInt64);
    params.thresholds = {thresholds->read<float>(DType::kFloat32), class_count};
  }

  params.part_count =
      min(row_count / max(batch_size, int64_t{1}) / kRowsPerPart + 1, kMaxPartCount);
  const int64_t partial_bytes = batch_size * params.part_count * sizeof(PositionSummary);
  const Array partials = table.allocate(DType::kInt64, partial_bytes / 8);
  const Array mean_losses = table.allocate(DType::kFloat32, batch_size);
  params.partials = partials.write<PositionSummary>(DType::kInt64);
  params.mean_losses = mean_losses.write<float>(DType::kFloat32);
  dispatch(&Backend::record_positions, stats, params);
  return mean_losses.to_python();
}

}  // namespace

void bind_positions(py::module_& module) {
  using namespace py::literals;
  using Histogram = PositionHistogram;
  module.def("record_positions", record_positions);
  module.attr("POSITION_TABLE_LAYOUT") =
      py::dict("dim_count"_a = SamplePositions::kMaxDims,
               "worst_count"_a = SamplePositions::kWorstCount, "size"_a = kEntrySize);
  module.attr("POSITION_HISTOGRAM_LAYOUT") =
      py::dict("masked_count"_a = Histogram::kMaskedCount, "margins"_a = Histogram::kMargins,
               "confusion"_a = Histogram::kConfusion,
               "confidence_bin_count"_a = Histogram::kConfidenceBinCount);
  module.attr("MARGIN_BIN_WIDTH") = Histogram::kMarginBinWidth;
  module.attr("PROBABILITY_SCALE") = Histogram::kProbabilityScale;
}

}  // namespace fastbdr
