// The per-sample state that the loss kernels read and write. fastbdr/ops/sample_table.py owns the
// memory, and gets this layout from the bindings.
#pragma once

#include <cstdint>

#include "common/range_error.h"
#include "common/row_stats.h"

namespace fastbdr {

// The kernels update the counters, since a compiled or captured step runs no Python.
struct SampleTableStatus {
  RangeError error;
  uint64_t batch_count;        // batches whose statistics were written with any flag
  uint64_t trained_row_count;  // rows of the batches with kTrained
  int64_t max_batch_size;      // of the batches with kTrained
  int64_t padding_limit;       // An index in [−padding_limit, 0) pads an epoch, with weight 0.
};

// An int32 [kFieldCount, sample_count] table, and the batch that accesses it.
struct SampleTableView {
  enum Field { kWeight, kStats, kFlags = kStats + RowStatsView::kFieldCount, kFieldCount };
  static constexpr int32_t kTrained = 8;  // Python defines the other flags.
  // The limit on both the class count and the batch size, so that their sum fits an int32.
  static constexpr int32_t kMaxCount = INT32_MAX / 2;

  const float* weight = nullptr;
  RowStatsView stats;
  int32_t* flags = nullptr;
  int64_t sample_count = 0;
  SampleTableStatus* status = nullptr;

  const int64_t* index = nullptr;  // [batch_size]
  int64_t batch_size = 0;
  int32_t batch_flags = 0;  // set in `flags` for each sample of the batch

  FASTBDR_INLINE explicit operator bool() const { return weight != nullptr; }

  FASTBDR_INLINE bool is_padding(int64_t sample) const {
    return sample < 0 && ~sample < status->padding_limit;
  }

  FASTBDR_INLINE float get_weight(int64_t sample) const { return sample < 0 ? 0 : weight[sample]; }

  // Of a row with a non-finite loss, only the label is stored.
  FASTBDR_INLINE void store_stats(int64_t sample, const RowStats& row) const {
    stats.store(sample, is_finite(row.loss) ? row : RowStats{.given_label = row.given_label});
  }

  // Once for each batch. `batch_stats` is null if the batch only reads its weights.
  FASTBDR_INLINE void update_counters(const RowStatsView& batch_stats) const {
    if (batch_stats && batch_flags) ++status->batch_count;
    if (!(batch_flags & kTrained)) return;
    status->trained_row_count += batch_size;
    status->max_batch_size = max(status->max_batch_size, batch_size);
  }
};

}  // namespace fastbdr
