// Access to the sample table. A write has two phases, so that a sample that occurs twice in a batch
// gets all fields from its last row: each row claims its sample with an atomic maximum, and then
// the rows whose claims won are committed: after a barrier if the grid has one block, and otherwise
// by a second kernel.
#pragma once

#include "cuda/grid.cuh"

namespace fastbdr::cuda {

// Keeps the first error until the host clears it.
inline __device__ void store_range_error(RangeError& error, RangeError::Kind kind, int64_t value,
                                         int64_t limit) {
  auto* stored_kind = reinterpret_cast<unsigned long long*>(&error.kind);
  if (atomicCAS(stored_kind, RangeError::kNone, kind) != RangeError::kNone) return;
  error.value = value;
  error.limit = limit;
}

// Call with the whole grid.
inline __device__ void check_targets(const TargetCheckParams& params) {
  for_each_in_grid(params.size, [&](int64_t i) {
    const int64_t target = params.target[i];
    const bool is_invalid = params.is_invalid(target);
    if (is_invalid)
      store_range_error(*params.error, RangeError::kTarget, target, params.class_count);
    if (params.masked_target) params.masked_target[i] = is_invalid ? params.ignore_index : target;
  });
}

// Sets the flags of the row's sample, and returns its weight. An invalid index gets weight 0.
inline __device__ float visit_sample(const SampleTableView& table, int64_t row) {
  const int64_t sample = table.index[row];
  if (in_range(sample, table.sample_count)) {
    if (table.batch_flags) atomicOr(table.flags + sample, table.batch_flags);
    return table.weight[sample];
  }
  if (!table.is_padding(sample))
    store_range_error(table.status->error, RangeError::kIndex, sample, table.sample_count);
  return 0;
}

// A claim is held in the sample's `given_label`, and exceeds every class.
inline __device__ int32_t get_claim(int64_t row) {
  return SampleTableView::kMaxCount + 1 + static_cast<int32_t>(row);
}

inline __device__ void claim_sample(const SampleTableView& table, int64_t row) {
  const int64_t sample = table.index[row];
  if (in_range(sample, table.sample_count))
    atomicMax(table.stats.given_label + sample, get_claim(row));
}

// Call with the whole grid, after every row has made its claim.
inline __device__ void commit_stats(const SampleTableView& table, const RowStatsView& stats) {
  for_each_in_grid(table.batch_size, [&](int64_t row) {
    const int64_t sample = table.index[row];
    const RowStats row_stats = stats.load(row);
    if (in_range(sample, table.sample_count) &&
        atomicCAS(table.stats.given_label + sample, get_claim(row), -1) == get_claim(row)) {
      table.store_stats(sample, row_stats);
    }
  });
}

}  // namespace fastbdr::cuda
