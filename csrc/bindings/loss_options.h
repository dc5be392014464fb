// The options that all loss functions share.
#pragma once

#include <string_view>

#include "bindings/array.h"

namespace fastbdr {

enum class Reduction { kNone, kMean, kSum };

inline Reduction parse_reduction(py::handle object) {
  const char* text = PyUnicode_Check(object.ptr()) ? PyUnicode_AsUTF8(object.ptr()) : "";
  if (!text) throw py::error_already_set();
  const std::string_view name = text;
  if (name == "none") return Reduction::kNone;
  if (name == "mean") return Reduction::kMean;
  if (name == "sum") return Reduction::kSum;
  throw py::value_error(
      py::str("reduction must be 'none', 'mean' or 'sum', got {!r}").format(object));
}

inline const float* read_sample_weight(Array& sample_weight, int64_t batch_size) {
  if (sample_weight.shape().size() != 1 || sample_weight.size() != batch_size) {
    throw py::value_error(py::str("sample_weight has shape {}, but the batch has {} samples")
                              .format(to_tuple(sample_weight.shape()), batch_size));
  }
  return sample_weight.read<float>(DType::kFloat32);
}

// The flags of a forward function's `outputs` argument. The loss is always returned.
enum OutputFlags { kLossOnly = 0, kSaveForBackward = 1, kReturnStats = 2 };

}  // namespace fastbdr
