// The statistics of one row of logits. fastbdr/ops/row_stats.py documents the fields, and gets
// their layout from the bindings.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/portable.h"

namespace fastbdr {

// The defaults mean "unknown".
struct RowStats {
  float loss = kNaN<float>;
  float margin = kNaN<float>;
  float top2_gap = kNaN<float>;
  int32_t given_label = -1;
  int32_t top_other_class = -1;
};

// RowStats as a structure of arrays.
struct RowStatsView {
  static constexpr int kFieldCount = sizeof(RowStats) / sizeof(int32_t);

  float* loss = nullptr;
  float* margin = nullptr;  // If this is null, only `loss` is known.
  float* top2_gap = nullptr;
  int32_t* given_label = nullptr;
  int32_t* top_other_class = nullptr;

  // The packed layout is int32 [kFieldCount, row_count], with the fields in RowStats' order.
  static RowStatsView unpack(int32_t* packed, int64_t row_count) {
    const auto get_field = [=](size_t offset) {
      return packed + offset / sizeof(int32_t) * row_count;
    };
    return {reinterpret_cast<float*>(get_field(offsetof(RowStats, loss))),
            reinterpret_cast<float*>(get_field(offsetof(RowStats, margin))),
            reinterpret_cast<float*>(get_field(offsetof(RowStats, top2_gap))),
            get_field(offsetof(RowStats, given_label)),
            get_field(offsetof(RowStats, top_other_class))};
  }

  FASTBDR_INLINE explicit operator bool() const { return loss != nullptr; }

  FASTBDR_INLINE RowStats load(int64_t row) const {
    if (!margin) return {.loss = loss[row]};
    return {loss[row], margin[row], top2_gap[row], given_label[row], top_other_class[row]};
  }

  FASTBDR_INLINE void store(int64_t row, const RowStats& stats) const {
    loss[row] = stats.loss;
    margin[row] = stats.margin;
    top2_gap[row] = stats.top2_gap;
    given_label[row] = stats.given_label;
    top_other_class[row] = stats.top_other_class;
  }
};

}  // namespace fastbdr
