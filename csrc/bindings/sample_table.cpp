#include "bindings/sample_table.h"

#include <cstddef>
#include <type_traits>

#include "bindings/dispatch.h"
#include "bindings/module.h"

namespace fastbdr {

SampleTableArguments::SampleTableArguments(const py::tuple& arguments)
    : fields(arguments[0], "the sample table"),
      status(arguments[1], "the sample table's status"),
      index(arguments[2], "index") {
  status.check_same_device(fields);
  index.check_same_device(fields);
  const int64_t sample_count = fields.size() / SampleTableView::kFieldCount;
  if (sample_count == 0 || fields.size() % SampleTableView::kFieldCount ||
      status.size() * sizeof(int64_t) != sizeof(SampleTableStatus)) {
    throw py::value_error(
        py::str("invalid sample table: fields has shape {} and status has shape {}")
            .format(to_tuple(fields.shape()), to_tuple(status.shape())));
  }
  if (index.kind() != Array::Kind::kInteger && index.size() > 0)
    index.throw_dtype_error("integers");
  if (index.shape().size() != 1) {
    throw py::value_error(
        py::str("index must have one dimension, got shape {}").format(to_tuple(index.shape())));
  }
  if (index.size() > SampleTableView::kMaxCount) {
    throw py::value_error(py::str("index has {} entries; the limit for a batch is {}")
                              .format(index.size(), SampleTableView::kMaxCount));
  }
  int32_t* data = fields.write<int32_t>(DType::kInt32);
  view = {
      .weight = reinterpret_cast<float*>(data + SampleTableView::kWeight * sample_count),
      .stats = RowStatsView::unpack(data + SampleTableView::kStats * sample_count, sample_count),
      .flags = data + SampleTableView::kFlags * sample_count,
      .sample_count = sample_count,
      .status = status.write<SampleTableStatus>(DType::kInt64),
      .index = index.read<int64_t>(DType::kInt64),
      .batch_size = index.size(),
      .batch_flags = arguments[3].cast<int32_t>()};
}

void SampleTableArguments::check_batch(const Array& array, int64_t batch_size) const {
  array.check_same_device(fields);
  if (batch_size == index.size()) return;
  throw py::value_error(py::str("index has {} entries, but the batch has {} samples")
                            .format(index.size(), batch_size));
}

Array allocate_row_stats(const Array& reference, int64_t row_count, RowStatsView& view) {
  const int64_t shape[] = {RowStatsView::kFieldCount, row_count};
  const Array packed = reference.allocate(DType::kInt32, shape);
  view = RowStatsView::unpack(packed.write<int32_t>(DType::kInt32), row_count);
  return packed;
}

namespace {

// Returns the samples' weights. `stats` is empty, or holds the losses, or all fields of RowStats.
py::object update_sample_table(const py::tuple& table_arguments, const py::list& stats) {
  const SampleTableArguments table(table_arguments);
  std::optional<Array> fields[RowStatsView::kFieldCount];
  const auto read_field = [&]<class T>(size_t offset, T*& pointer) {
    const size_t i = offset / sizeof(int32_t);
    Array& field = fields[i].emplace(py::object(stats[i]), "the batch's statistics");
    table.check_batch(field, field.size());
    const DType dtype = std::is_same_v<T, float> ? DType::kFloat32 : DType::kInt32;
    pointer = const_cast<T*>(field.read<T>(dtype));
  };
  RowStatsView view;
  if (stats.size() > 0) read_field(offsetof(RowStats, loss), view.loss);
  if (stats.size() > 1) {
    read_field(offsetof(RowStats, margin), view.margin);
    read_field(offsetof(RowStats, top2_gap), view.top2_gap);
    read_field(offsetof(RowStats, given_label), view.given_label);
    read_field(offsetof(RowStats, top_other_class), view.top_other_class);
  }
  const Array weights = table.fields.allocate(DType::kFloat32, table.index.size());
  const SampleTableParams params = {table.view, view, weights.write<float>(DType::kFloat32)};
  dispatch(&Backend::update_sample_table, table.index, params);
  return weights.to_python();
}

// Returns a copy of `target` with `ignore_index` for each class that is out of range, and stores
// the range error in the sample table's status.
py::object mask_invalid_targets(py::handle status_object, py::handle target_object,
                                int64_t class_count, int64_t ignore_index) {
  const Array status(status_object, "the sample table's status");
  Array target(target_object, "target");
  target.check_same_device(status);
  if (target.kind() != Array::Kind::kInteger) target.throw_dtype_error("integer class indices");
  if (status.size() * sizeof(int64_t) != sizeof(SampleTableStatus)) {
    throw py::value_error(
        py::str("invalid sample table: status has shape {}").format(to_tuple(status.shape())));
  }
  const Array masked_target = status.allocate(DType::kInt64, target.shape());
  const TargetCheckParams params = {.target = target.read<int64_t>(DType::kInt64),
                                    .size = target.size(),
                                    .class_count = class_count,
                                    .ignore_index = ignore_index,
                                    .error = &status.write<SampleTableStatus>(DType::kInt64)->error,
                                    .masked_target = masked_target.write<int64_t>(DType::kInt64)};
  dispatch(&Backend::mask_invalid_targets, target, params);
  return masked_target.to_python();
}

void export_layouts(py::module_& module) {
  using namespace py::literals;
  // For each field of RowStats: its name, its index in the packed layout, and its dtype.
  const auto describe = []<class T>(const char* name, size_t offset, T) {
    return py::make_tuple(name, offset / sizeof(T), std::is_same_v<T, float> ? "float32" : "int32");
  };
#define FIELD(name) describe(#name, offsetof(RowStats, name), RowStats{}.name)
  module.attr("ROW_STATS_LAYOUT") = py::make_tuple(FIELD(loss), FIELD(margin), FIELD(top2_gap),
                                                   FIELD(given_label), FIELD(top_other_class));
#undef FIELD

  // The index of each field in the table, and of each member in the status.
  module.attr("SAMPLE_TABLE_LAYOUT") = py::dict(
      "weight"_a = int{SampleTableView::kWeight}, "stats"_a = int{SampleTableView::kStats},
      "flags"_a = int{SampleTableView::kFlags}, "size"_a = int{SampleTableView::kFieldCount});
#define MEMBER(name) py::arg(#name) = offsetof(SampleTableStatus, name) / sizeof(int64_t)
  module.attr("SAMPLE_TABLE_STATUS_LAYOUT") = py::dict(
      MEMBER(error), MEMBER(batch_count), MEMBER(trained_row_count), MEMBER(max_batch_size),
      MEMBER(padding_limit), "size"_a = sizeof(SampleTableStatus) / sizeof(int64_t));
#undef MEMBER
  module.attr("TRAINED") = SampleTableView::kTrained;
}

}  // namespace

void bind_sample_table(py::module_& module) {
  module.def("update_sample_table", update_sample_table);
  module.def("mask_invalid_targets", mask_invalid_targets);
  export_layouts(module);
}

}  // namespace fastbdr
