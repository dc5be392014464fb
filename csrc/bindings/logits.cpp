#include "bindings/logits.h"

#include <algorithm>

#include "common/sample_table.h"

namespace fastbdr {
namespace {

int get_class_dim(const Array& logits) { return logits.shape().size() > 1; }

void check_shapes(const Array& logits, const Array& target) {
  const Shape shape = logits.shape(), target_shape = target.shape();
  if (shape.size() == 1 && target_shape.empty() && shape[0] > 0) return;
  if (shape.size() > 1 && target_shape.size() + 1 == shape.size() && target_shape[0] == shape[0] &&
      shape[1] > 0 && std::ranges::equal(shape.subspan(2), target_shape.subspan(1))) {
    return;
  }
  throw py::value_error(
      py::str("logits has shape {} and target has shape {}; expected [batch, classes, ...] with at "
              "least one class, and [batch, ...]")
          .format(to_tuple(shape), to_tuple(target_shape)));
}

}  // namespace

std::optional<LogitsLayout> find_layout(const Array& array, DType dtype) {
  if (!array.has_dtype(dtype)) return std::nullopt;
  if (array.size() == 0) return LogitsLayout{1, 1, 1, 1, 0, 0, 0};
  const Shape shape = array.shape();
  const int class_dim = get_class_dim(array);
  const int64_t class_stride = shape[class_dim] == 1 ? 1 : array.get_stride(class_dim);
  if (class_stride < 0) return std::nullopt;

  // Coalesce the other dimensions, innermost first.
  int64_t sizes[3] = {1, 1, 1}, strides[3] = {1, 0, 0};
  int64_t extent = (shape[class_dim] - 1) * class_stride + 1;
  int count = 0;
  for (int dim = static_cast<int>(shape.size()) - 1; dim >= 0; --dim) {
    if (dim == class_dim || shape[dim] == 1) continue;
    const int64_t stride = array.get_stride(dim);
    if (stride < 0) return std::nullopt;
    extent += (shape[dim] - 1) * stride;
    if (count == 0 || stride != sizes[count - 1] * strides[count - 1]) {
      if (count == 3) return std::nullopt;
      strides[count++] = stride;
    }
    sizes[count - 1] *= shape[dim];
  }
  if (class_stride != 1 && strides[0] != 1) return std::nullopt;
  return LogitsLayout{class_stride, sizes[0], strides[0], sizes[1], strides[1], strides[2], extent};
}

LogitsArguments::LogitsArguments(py::handle logits_object, py::handle target_object,
                                 py::handle weight_object)
    : logits(logits_object, "logits"),
      target(target_object, "target"),
      weight(make_optional_array(weight_object, "weight", logits)),
      acc_dtype(get_acc_dtype(logits.get_float_dtype())) {
  target.check_same_device(logits);
  if (target.kind() != Array::Kind::kInteger && target.size() > 0)
    target.throw_dtype_error("integer class indices");
  check_shapes(logits, target);
  const int64_t class_count = logits.shape()[get_class_dim(logits)];
  if (class_count > SampleTableView::kMaxCount) {
    throw py::value_error(py::str("logits has {} classes; the limit is {}")
                              .format(class_count, SampleTableView::kMaxCount));
  }
  if (weight && (weight->shape().size() != 1 || weight->size() != class_count)) {
    throw py::value_error(py::str("weight has shape {}, but there are {} classes")
                              .format(to_tuple(weight->shape()), class_count));
  }
  batch = {.dtype = logits.get_float_dtype(),
           .logits = logits.data(),
           .layout = {},
           .row_count = target.size(),
           .class_count = class_count,
           .target = target.read<int64_t>(DType::kInt64),
           .class_weight = weight ? weight->read(acc_dtype) : nullptr};
  if (const auto layout = find_layout(logits, batch.dtype)) {
    batch.layout = *layout;
  } else {
    make_logits_contiguous();
  }
}

void LogitsArguments::make_logits_contiguous() {
  batch.logits = logits.read(batch.dtype);
  batch.layout = find_layout(logits, batch.dtype).value();
}

}  // namespace fastbdr
