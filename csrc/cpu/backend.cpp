// The CPU backend. It validates all targets and indices before a kernel writes anything.
#include "cpu/backend.h"

#include "cpu/kernels.h"

namespace fastbdr::FASTBDR_TARGET {
namespace {

template <class IsExempt>
void check_range(RangeError::Kind kind, const int64_t* values, int64_t count, int64_t limit,
                 IsExempt is_exempt) {
  const auto is_invalid = [=](int64_t value) {
    return int{!in_range(value, limit)} & int{!is_exempt(value)};
  };
  int64_t invalid_count = 0;
  // No early exit, so that the loop vectorizes.
  for (int64_t i = 0; i < count; ++i) invalid_count += is_invalid(values[i]);
  for (int64_t i = 0; invalid_count && i < count; ++i) {
    if (is_invalid(values[i])) RangeError{kind, values[i], limit}.throw_if_set();
  }
}

void check_indices(const SampleTableView& table) {
  check_range(RangeError::kIndex, table.index, table.batch_size, table.sample_count,
              [&](int64_t sample) { return table.is_padding(sample); });
}

void prefetch_sample(const SampleTableView& table, int64_t sample) {
  const RowStatsView& stats = table.stats;
  for (const float* field : {stats.loss, stats.margin, stats.top2_gap})
    __builtin_prefetch(field + sample, 1);
  for (const int32_t* field : {stats.given_label, stats.top_other_class, table.flags})
    __builtin_prefetch(field + sample, 1);
}

// `stats` is optional.
void store_batch(const SampleTableView table, const RowStatsView stats) {
  // Stores retire in order, so without a prefetch their cache misses would not overlap.
  constexpr int64_t kPrefetchDistance = 8;
  if (!stats && !table.batch_flags) return;
  for (int64_t row = 0; row < table.batch_size; ++row) {
    const int64_t next_row = min(row + kPrefetchDistance, table.batch_size - 1);
    if (stats) prefetch_sample(table, max(table.index[next_row], int64_t{0}));
    const int64_t sample = table.index[row];
    if (sample < 0) continue;
    if (stats) table.store_stats(sample, stats.load(row));
    table.flags[sample] |= table.batch_flags;
  }
  table.update_counters(stats);
}

void filter(const ThresholdParams& params, const LaunchContext&) { filter_losses(params); }

void analyze(const ThresholdParams& params, const AnalysisBuffers& buffers, const LaunchContext&) {
  analyze_losses(params, buffers);
}

void cross_entropy_forward(const CrossEntropyParams& params, const LaunchContext&) {
  const LogitsBatch& batch = params.batch;
  check_range(RangeError::kTarget, batch.target, batch.row_count, batch.class_count,
              [&](int64_t target) { return target == params.ignore_index; });
  if (params.table) check_indices(params.table);
  compute_cross_entropy(params);
  if (params.table) store_batch(params.table, params.stats);
}

void analyze_logits(const CrossEntropyParams& loss, const ThresholdParams& threshold,
                    const AnalysisBuffers& buffers, const LaunchContext& context) {
  cross_entropy_forward(loss, context);
  analyze_losses(threshold, buffers);
}

void cross_entropy_backward(const CrossEntropyBackwardParams& params, const LaunchContext&) {
  compute_cross_entropy_gradient(params);
}

void binary_cross_entropy(const BinaryCrossEntropyParams& params, const LaunchContext&) {
  if (params.table) check_indices(params.table);
  compute_binary_cross_entropy(params);
  if (params.table) store_batch(params.table, params.stats);
}

void update_sample_table(const SampleTableParams& params, const LaunchContext&) {
  const SampleTableView& table = params.table;
  check_indices(table);
  for (int64_t row = 0; row < table.batch_size; ++row)
    params.weights[row] = table.get_weight(table.index[row]);
  store_batch(table, params.stats);
}

void mask_invalid_targets(const TargetCheckParams& params, const LaunchContext&) {
  for (int64_t i = 0; i < params.size; ++i) {
    const int64_t target = params.target[i];
    params.masked_target[i] = params.is_invalid(target) ? params.ignore_index : target;
    if (params.is_invalid(target) && params.error->kind == RangeError::kNone)
      *params.error = {RangeError::kTarget, target, params.class_count};
  }
}

}  // namespace

const Backend backend = {.workspace_bytes = 0,
                         .filter = filter,
                         .analyze = analyze,
                         .analyze_logits = analyze_logits,
                         .cross_entropy_forward = cross_entropy_forward,
                         .cross_entropy_backward = cross_entropy_backward,
                         .binary_cross_entropy = binary_cross_entropy,
                         .update_sample_table = update_sample_table,
                         .mask_invalid_targets = mask_invalid_targets,
                         .record_positions = record_positions};

}  // namespace fastbdr::FASTBDR_TARGET
