// A batch of logits as a strided [row, class] matrix. The rows are the elements of the target, in
// its order: samples, tokens or pixels.
#pragma once

#include <cstdint>

#include "common/dtype.h"

namespace fastbdr {

// All dimensions but the class dimension, coalesced into at most three: [outer, middle, inner].
// Strides are in elements, and `class_stride` or `inner_stride` is 1.
struct LogitsLayout {
  int64_t class_stride;
  int64_t inner_size, inner_stride;
  int64_t middle_size, middle_stride;
  int64_t outer_stride;
  int64_t extent;  // the largest offset of any element, plus 1

  // The offset of the row's first class.
  FASTBDR_INLINE int64_t get_offset(int64_t row) const {
    if (row < inner_size) return row * inner_stride;
    const int64_t middle = row / inner_size, offset = row % inner_size * inner_stride;
    if (middle < middle_size) return offset + middle * middle_stride;
    return offset + middle % middle_size * middle_stride + middle / middle_size * outer_stride;
  }

  // The number of rows from `row` on that are `inner_stride` apart.
  FASTBDR_INLINE int64_t count_uniform_rows(int64_t row) const {
    return inner_size - (row < inner_size ? row : row % inner_size);
  }
};

struct LogitsBatch {
  DType dtype;
  const void* logits;
  LogitsLayout layout;
  int64_t row_count, class_count;
  const int64_t* target;     // [row_count]
  const void* class_weight;  // optional acc_t [class_count]

  template <class T>
  FASTBDR_INLINE const T* get_row(int64_t row) const {
    return static_cast<const T*>(logits) + layout.get_offset(row);
  }
};

}  // namespace fastbdr
