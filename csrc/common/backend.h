// The operations that both the CPU and the CUDA backend implement. Pointers are to the backend's
// own memory, and are null where an optional one is absent. acc_t is the accumulation type: double
// for float64 input, and otherwise float.
#pragma once

#include <cstdint>

#include "common/binary_cross_entropy.h"
#include "common/bins.h"
#include "common/cross_entropy.h"
#include "common/logits.h"
#include "common/positions.h"
#include "common/sample_table.h"
#include "common/threshold.h"

namespace fastbdr {

// The stream and the temporary memory of one CUDA operation.
struct LaunchContext {
  void* stream = nullptr;
  void* workspace = nullptr;
};

struct ThresholdParams {
  DType dtype;
  const void* losses;
  int64_t size;
  const bool* mask;  // optional: false for padding; may alias `keep`
  double alpha;
  bool* keep;
};

struct Counts {
  int64_t kept_count;
  int64_t nonfinite_count;
  RangeError error;
};

// The outputs of `analyze` other than the mask.
struct AnalysisBuffers {
  Bins bins;
  int64_t* indices;  // [size], of which the first `counts->kept_count` are written
  SummaryStats* summary;
  double* edges;
  Counts* counts;
  int64_t* histogram;  // follows `counts` in memory
};

struct CrossEntropyParams {
  LogitsBatch batch;
  int64_t ignore_index;
  double label_smoothing = 0;
  bool is_mean = false;

  // The sample weights have at most one of these two sources.
  const float* sample_weight = nullptr;  // [row_count / rows_per_sample]
  int64_t rows_per_sample = 1;
  SampleTableView table = {};  // with one row for each sample; it also receives `stats`

  // Optional, and they require `stats`: a row whose margin exceeds its threshold gets weight 0.
  MarginThresholds margin_thresholds = {};
  const bool* is_maskable = nullptr;  // [row_count / rows_per_sample]

  // The outputs, all optional.
  void* losses = nullptr;        // acc_t [row_count]
  void* reduced_loss = nullptr;  // acc_t: their sum or mean
  void* saved = nullptr;         // acc_t: GradCoefficients as [4, row_count], then the mean's scale
  bool* is_valid = nullptr;      // [row_count]: false where the target is `ignore_index`
  RowStatsView stats = {};

  FASTBDR_INLINE bool is_masked(int64_t row, int64_t label, int64_t other_class,
                                float margin) const {
    return margin_thresholds && margin_thresholds.is_exceeded(label, other_class, margin) &&
           is_maskable[row / rows_per_sample];
  }

  template <class acc_t>
  FASTBDR_INLINE void store_totals(const LossTotals& totals) const {
    const double denominator = is_mean ? totals.weight : 1;
    if (reduced_loss) *static_cast<acc_t*>(reduced_loss) = acc_t(totals.loss / denominator);
    if (!saved) return;
    const int64_t scale_offset = GradCoefficients<acc_t>::kFieldCount * batch.row_count;
    static_cast<acc_t*>(saved)[scale_offset] = acc_t(1 / denominator);
  }
};

struct CrossEntropyBackwardParams {
  LogitsBatch batch;
  const void* saved;
  const void* grad_output;  // acc_t, scalar or [row_count]
  bool is_grad_output_per_row;
  void* grad_logits;
  LogitsLayout grad_layout;  // Its `class_stride` is 1 if and only if that of the logits is.

  template <class acc_t>
  FASTBDR_INLINE acc_t get_mean_scale() const {
    return static_cast<const acc_t*>(saved)[GradCoefficients<acc_t>::kFieldCount * batch.row_count];
  }
};

struct BinaryCrossEntropyParams {
  DType dtype;  // of the logits; the other operands are acc_t
  int64_t row_count, label_count;
  bool is_mean;
  StridedMatrix logits, target;
  StridedMatrix weight = {}, pos_weight = {};  // optional

  // The sample weights have at most one of these two sources.
  const float* sample_weight = nullptr;  // [row_count]
  SampleTableView table = {};            // It also receives `stats`.

  // The outputs, all optional.
  void* losses = nullptr;          // acc_t [row_count, label_count]
  void* reduced_loss = nullptr;    // acc_t: their sum or mean
  void* gradient = nullptr;        // acc_t [row_count, label_count], for a grad_output of 1
  float* table_weights = nullptr;  // [row_count]: the weights that were read from `table`
  RowStatsView stats = {};

  FASTBDR_INLINE double get_denominator() const {
    return is_mean ? static_cast<double>(row_count * label_count) : 1;
  }

  template <class acc_t>
  FASTBDR_INLINE void store_totals(const LossTotals& totals) const {
    if (reduced_loss) *static_cast<acc_t*>(reduced_loss) = acc_t(totals.loss / get_denominator());
  }
};

// Reads a batch's sample weights, sets its flags, and stores its statistics. Of several rows for
// one sample, the last is stored.
struct SampleTableParams {
  SampleTableView table;
  RowStatsView stats;  // optional
  float* weights;      // [table.batch_size]
};

// Stores a range error if a target is neither a class nor `ignore_index`.
struct TargetCheckParams {
  const int64_t* target = nullptr;
  int64_t size = 0, class_count = 0, ignore_index = 0;
  RangeError* error = nullptr;
  int64_t* masked_target = nullptr;  // optional: a copy with `ignore_index` for each such target

  FASTBDR_INLINE bool is_invalid(int64_t value) const {
    return value != ignore_index && !in_range(value, class_count);
  }
};

struct Backend {
  int64_t workspace_bytes;
  void (*filter)(const ThresholdParams&, const LaunchContext&);
  void (*analyze)(const ThresholdParams&, const AnalysisBuffers&, const LaunchContext&);
  // The threshold rule reads the cross-entropy's `losses`, with its `is_valid` as the mask.
  void (*analyze_logits)(const CrossEntropyParams&, const ThresholdParams&, const AnalysisBuffers&,
                         const LaunchContext&);
  void (*cross_entropy_forward)(const CrossEntropyParams&, const LaunchContext&);
  void (*cross_entropy_backward)(const CrossEntropyBackwardParams&, const LaunchContext&);
  void (*binary_cross_entropy)(const BinaryCrossEntropyParams&, const LaunchContext&);
  void (*update_sample_table)(const SampleTableParams&, const LaunchContext&);
  void (*mask_invalid_targets)(const TargetCheckParams&, const LaunchContext&);
  void (*record_positions)(const PositionParams&, const LaunchContext&);
};

}  // namespace fastbdr
