// Logits, targets and class weights, validated against each other.
#pragma once

#include <optional>

#include "bindings/array.h"
#include "common/logits.h"

namespace fastbdr {

// The layout of [classes], [batch, classes] or [batch, classes, ...] elements of `dtype`, or
// nothing if the kernels cannot access `array` in place.
std::optional<LogitsLayout> find_layout(const Array& array, DType dtype);

// Owns the arrays, or their copies, that `batch` points to.
struct LogitsArguments {
  Array logits, target;
  std::optional<Array> weight;
  DType acc_dtype;
  LogitsBatch batch;

  LogitsArguments(py::handle logits_object, py::handle target_object, py::handle weight_object);

  void make_logits_contiguous();
};

}  // namespace fastbdr
