// Reduces the RowStats of a batch's positions (tokens or pixels) to state of bounded size: each
// sample's mean loss and worst positions, and one histogram. fastbdr/ops/position_table.py owns the
// memory, and gets this layout from the bindings.
#pragma once

#include <math.h>

#include <cstdint>

#include "common/range_error.h"
#include "common/row_stats.h"

namespace fastbdr {

// The margins above which a position gets weight 0. They are not negative.
struct MarginThresholds {
  const float* values = nullptr;  // [given label, top other class]
  int64_t class_count = 0;

  FASTBDR_INLINE explicit operator bool() const { return values != nullptr; }

  FASTBDR_INLINE bool is_exceeded(int64_t label, int64_t other_class, float margin) const {
    return margin > 0 && margin > values[label * class_count + other_class];
  }
};

// What is stored for one sample.
struct SamplePositions {
  static constexpr int kMaxDims = 3, kWorstCount = 8;

  int32_t shape[kMaxDims];  // right-aligned, with 0 for an absent dimension
  struct {
    int32_t position;  // the flat index within the sample, or −1
    RowStats stats;
  } worst[kWorstCount];  // in descending order of loss
  int32_t target_count;
  float gap_sum;
};

// The sums and the top-k losses of some positions of one sample.
struct PositionSummary {
  static constexpr int kSize = SamplePositions::kWorstCount;
  static constexpr float kMaxGap = 8;  // A larger top-2 gap, or an unknown one, counts as this.

  double loss_sum = 0;
  float gap_sum = 0;
  int32_t count = 0;
  // The loss's bits above the complement of the position, so that the first position wins a tie.
  // Descending, and 0 where empty.
  uint64_t keys[kSize] = {};

  FASTBDR_INLINE static int32_t get_position(uint64_t key) { return int32_t(~uint32_t(key)); }

  // Increases with the loss, which must be finite.
  FASTBDR_INLINE static int32_t get_loss_bits(float loss) {
    return bit_cast<int32_t>(max(loss, 0.0f));
  }

  FASTBDR_INLINE static uint64_t make_key(int32_t loss_bits, int64_t position) {
    return uint64_t(loss_bits) << 32 | ~uint32_t(position);
  }

  FASTBDR_INLINE uint64_t get_min_key() const { return keys[kSize - 1]; }

  FASTBDR_INLINE void insert(uint64_t key) {
    for (uint64_t& entry : keys) sort_pair(entry, key);
  }

  FASTBDR_INLINE void add(float loss, float gap, int64_t position) {
    loss_sum += loss;
    gap_sum += gap < kMaxGap ? gap : kMaxGap;
    ++count;
    const uint64_t key = make_key(get_loss_bits(loss), position);
    if (is_finite(loss) && key > get_min_key()) insert(key);
  }

  FASTBDR_INLINE void merge(const PositionSummary& other) {
    loss_sum += other.loss_sum;
    gap_sum += other.gap_sum;
    count += other.count;
    if (other.keys[0] <= keys[kSize - 1]) return;
    // A bitonic merge that keeps the upper half.
    for (int i = 0; i < kSize; ++i) keys[i] = max(keys[i], other.keys[kSize - 1 - i]);
    for (int distance = kSize / 2; distance > 0; distance /= 2) {
      for (int i = 0; i < kSize; ++i) {
        if (!(i & distance)) sort_pair(keys[i], keys[i | distance]);
      }
    }
  }

 private:
  FASTBDR_INLINE static void sort_pair(uint64_t& larger, uint64_t& smaller) {
    const uint64_t minimum = min(larger, smaller);
    larger = max(larger, smaller);
    smaller = minimum;
  }
};

// The offsets of the int64 counters. Integer sums do not depend on the order of the atomics.
struct PositionHistogram {
  static constexpr int kMaskedCount = 0;
  // The positions with a positive margin, by that margin.
  static constexpr int kMargins = 1, kMarginBinCount = 64;
  static constexpr float kMarginBinWidth = 0.25f;
  // [predicted class, confidence bin, class_count + 1]: the positions by given label, and then the
  // sum of their second largest probabilities in fixed point.
  static constexpr int kConfusion = kMargins + kMarginBinCount, kConfidenceBinCount = 32;
  static constexpr float kProbabilityScale = 1 << 20;
  // Neighbouring pixels are correlated, so a strided subsample of a large image tells as much.
  static constexpr int64_t kMaxPositionsPerSample = 2048;

  static constexpr int64_t get_size(int64_t class_count) {
    return kConfusion + class_count * kConfidenceBinCount * (class_count + 1);
  }

  // Two bins for each power of 2 of −log(top probability), the most confident first.
  FASTBDR_INLINE static int get_confidence_bin(float top_nll) {
    constexpr float kMinNll = 0x1p-14f;
    const int offset = bit_cast<int32_t>(max(top_nll, kMinNll)) - bit_cast<int32_t>(kMinNll);
    return min(offset >> 22, kConfidenceBinCount - 1);
  }
};

// Where one position is counted. The offsets are meaningful only if `is_valid`.
struct PositionBins {
  int32_t is_valid;
  int32_t given_label;
  int32_t confusion, margin_counter;  // offsets in the histogram
  int32_t threshold;                  // the offset in MarginThresholds
  float margin, log_runner_up_probability;

  // Without branches, so that a loop over it vectorizes.
  FASTBDR_INLINE static PositionBins find(const RowStats& row, int32_t class_count) {
    using Histogram = PositionHistogram;
    const auto clamp = [=](int32_t label) { return max(min(label, class_count - 1), 0); };
    const int32_t predicted = row.margin > 0 ? row.top_other_class : row.given_label;
    const float excess = max(row.margin, 0.0f), top_nll = row.loss - excess;
    const int32_t bin =
        clamp(predicted) * Histogram::kConfidenceBinCount + Histogram::get_confidence_bin(top_nll);
    const float margin_bin =
        min(excess / Histogram::kMarginBinWidth, Histogram::kMarginBinCount - 1.0f);
    return {is_finite(row.loss) & (clamp(row.given_label) == row.given_label) &
                (clamp(predicted) == predicted),
            row.given_label,
            Histogram::kConfusion + bin * (class_count + 1),
            Histogram::kMargins + int32_t(margin_bin),
            clamp(row.given_label) * class_count + clamp(predicted),
            row.margin,
            -top_nll - row.top2_gap};
  }
};

// Two phases: summarize each part of each sample, then merge and store each sample's parts.
struct PositionParams {
  RowStatsView stats;
  int64_t row_count;
  const int64_t* index;  // [batch_size]
  int64_t batch_size;
  // Without these, each sample has row_count / batch_size consecutive rows.
  const int64_t* segment_ids = nullptr;     // [row_count]
  const int64_t* segment_bounds = nullptr;  // [2, batch_size]: the first and the last row
  int32_t shape[SamplePositions::kMaxDims] = {};

  SamplePositions* table = nullptr;
  int64_t sample_count = 0;
  int64_t* histogram = nullptr;  // optional, with `thresholds`
  MarginThresholds thresholds = {};

  int64_t part_count = 1;
  PositionSummary* partials = nullptr;  // [batch_size, part_count]
  float* mean_losses = nullptr;         // [batch_size]

  struct RowRange {
    int64_t begin, size;
  };

  FASTBDR_INLINE RowRange get_rows(int64_t segment) const {
    if (!segment_ids) return {segment * (row_count / batch_size), row_count / batch_size};
    const int64_t first = segment_bounds[segment], last = segment_bounds[batch_size + segment];
    return in_range(first, row_count) && in_range(last, row_count) && first <= last
               ? RowRange{first, last + 1 - first}
               : RowRange{0, 0};
  }

  FASTBDR_INLINE bool has_target(int64_t segment, int64_t row) const {
    return stats.given_label[row] >= 0 && (!segment_ids || segment_ids[row] == segment);
  }

  struct Part {
    int64_t segment, first_row;  // of the sample
    int64_t begin, end;          // positions
  };

  // What entry `task` of `partials` summarizes.
  FASTBDR_INLINE Part get_part(int64_t task) const {
    const int64_t segment = task / part_count;
    const RowRange rows = get_rows(segment);
    const int64_t part_size = ceil_div(rows.size, part_count);
    const int64_t begin = task % part_count * part_size;
    return {segment, rows.begin, begin, min(begin + part_size, rows.size)};
  }

  // The distance between the positions that the histogram counts, or 0 if it omits the sample.
  FASTBDR_INLINE int64_t get_count_stride(int64_t segment) const {
    if (!histogram || !in_range(index[segment], sample_count)) return 0;
    // Odd, so that it does not divide the usual image widths.
    return ceil_div(get_rows(segment).size, PositionHistogram::kMaxPositionsPerSample) | 1;
  }

  // Calls `add(counter, value)` for one position. The value can be 0.
  template <class Add>
  FASTBDR_INLINE void count_position(const PositionBins& bins, float runner_up_probability,
                                     Add add) const {
    using Histogram = PositionHistogram;
    const int32_t probability =
        int32_t(min(runner_up_probability, 1.0f) * Histogram::kProbabilityScale + .5f);
    add(histogram + bins.confusion + bins.given_label, 1);
    add(histogram + bins.confusion + thresholds.class_count, probability);
    add(histogram + bins.margin_counter, bins.margin > 0);
    add(histogram + Histogram::kMaskedCount, bins.margin > thresholds.values[bins.threshold]);
  }

  // The same for one thread's share of a sample's positions, without the values of 0.
  template <class Add>
  FASTBDR_INLINE void count_positions(int64_t segment, int rank, int thread_count, Add add) const {
    const int64_t stride = get_count_stride(segment);
    const RowRange rows = get_rows(segment);
    for (int64_t position = rank * stride; stride && position < rows.size;
         position += thread_count * stride) {
      if (!has_target(segment, rows.begin + position)) continue;
      const auto bins =
          PositionBins::find(stats.load(rows.begin + position), int32_t(thresholds.class_count));
      if (!bins.is_valid) continue;
      count_position(bins, expf(bins.log_runner_up_probability),
                     [&](int64_t* counter, int64_t value) {
                       if (value) add(counter, value);
                     });
    }
  }

  // The share of thread `rank` of `thread_count` in a sample's entries of `partials`.
  FASTBDR_INLINE PositionSummary merge_parts(int64_t segment, int rank, int thread_count) const {
    PositionSummary summary;
    for (int64_t part = rank; part < part_count; part += thread_count)
      summary.merge(partials[segment * part_count + part]);
    return summary;
  }

  FASTBDR_INLINE void finish_sample(int64_t segment, const PositionSummary& summary,
                                    bool should_store) const {
    mean_losses[segment] = summary.count ? float(summary.loss_sum / summary.count) : kNaN<float>;
    if (!should_store || !in_range(index[segment], sample_count)) return;

    SamplePositions sample;  // a local copy, so that no load waits for a store
    for (int dim = 0; dim < SamplePositions::kMaxDims; ++dim) sample.shape[dim] = shape[dim];
    const int64_t begin = get_rows(segment).begin;
    for (int i = 0; i < PositionSummary::kSize; ++i) {
      const int32_t position = PositionSummary::get_position(summary.keys[i]);
      sample.worst[i] = {position, position < 0 ? RowStats{} : stats.load(begin + position)};
    }
    sample.target_count = summary.count;
    sample.gap_sum = summary.gap_sum;
    table[index[segment]] = sample;
  }
};

}  // namespace fastbdr
