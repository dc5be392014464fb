// The sample table as an argument of the operations that use it.
#pragma once

#include "bindings/array.h"
#include "common/sample_table.h"

namespace fastbdr {

// Owns the arrays that `view` points to.
struct SampleTableArguments {
  Array fields, status, index;
  SampleTableView view;

  // `arguments` is the tuple (fields, status, index, flags).
  explicit SampleTableArguments(const py::tuple& arguments);

  // Throws unless `array` is on the table's device and `batch_size` is the length of the index.
  void check_batch(const Array& array, int64_t batch_size) const;
};

// A new array for the packed RowStats of `row_count` rows, on the device of `reference`.
Array allocate_row_stats(const Array& reference, int64_t row_count, RowStatsView& view);

}  // namespace fastbdr
