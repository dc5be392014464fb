// Records a batch's positions; see common/positions.h.
#include "cpu/convert.h"
#include "cpu/kernels.h"
#include "cpu/subnormals.h"
#include "cpu/threads.h"
#include "cpu/vector_math.h"

namespace fastbdr::FASTBDR_TARGET {
namespace {

using Ints = IntsLike<Floats>;
constexpr int kStep = kLanes<float>;

// The first `count` lanes, with zeros after them.
FASTBDR_INLINE Ints load_ints(const int32_t* source, int64_t count) {
  return bit_cast<Ints>(load_widened(reinterpret_cast<const float*>(source), count));
}

// The vector form of `PositionParams::has_target`, for at most `count` rows from `row` on.
FASTBDR_INLINE Ints find_targets(const PositionParams& params, int64_t segment, int64_t row,
                                 int count) {
  Ints has_target =
      (load_ints(params.stats.given_label + row, count) >= 0) & (iota<Ints>() < count);
  for (int lane = 0; params.segment_ids && lane < count; ++lane)
    has_target[lane] &= -int32_t{params.segment_ids[row + lane] == segment};
  return has_target;
}

// A scalar top-k selection mispredicts a branch for each insertion. This one filters a block
// against the k-th key so far, and then inserts what remains, both without branches.
PositionSummary summarize_part(const PositionParams& params, PositionParams::Part part) {
  constexpr int kBlockSize = 32;
  PositionSummary summary;
  Doubles loss_sums[kParts<float>] = {};
  Floats gap_sums = {};
  Ints counts = {};
  for (int64_t start = part.begin; start < part.end; start += kBlockSize) {
    const int size = min(part.end - start, int64_t{kBlockSize});
    float candidates[kBlockSize];  // NaN without a target or a finite loss
    Floats max_loss = splat<Floats>(-kInfinity<float>);
    for (int i = 0; i < size; i += kStep) {
      const int64_t row = part.first_row + start + i;
      const int count = min(size - i, kStep);
      const Ints has_target = find_targets(params, part.segment, row, count);
      const Floats losses = has_target ? load_widened(params.stats.loss + row, count) : Floats{};
      for (int j = 0; j < kParts<float>; ++j) loss_sums[j] += widen_part(losses, j);
      const Floats gaps = load_widened(params.stats.top2_gap + row, count);
      const Floats max_gap = splat<Floats>(PositionSummary::kMaxGap);
      gap_sums += has_target ? (gaps < max_gap ? gaps : max_gap) : Floats{};
      counts -= has_target;
      const Floats finite = has_target & is_finite(losses) ? losses : splat<Floats>(kNaN<float>);
      store(candidates + i, finite);
      max_loss = max(finite, max_loss);
    }
    const auto make_key = [&](float loss, int i) {
      return PositionSummary::make_key(PositionSummary::get_loss_bits(loss), start + i);
    };
    const uint64_t min_key = summary.get_min_key();
    if (make_key(reduce_max(max_loss), 0) <= min_key) continue;

    uint64_t keys[kBlockSize];
    int key_count = 0;
    for (int i = 0; i < size; ++i) {
      const uint64_t key = keys[key_count] = make_key(candidates[i], i);
      key_count += (key > min_key) & (candidates[i] == candidates[i]);
    }
    for (int i = 0; i < key_count; ++i) summary.insert(keys[i]);
  }
  summary.loss_sum = reduce_sum(loss_sums[0] + loss_sums[1]);
  summary.gap_sum = reduce_sum(gap_sums);
  summary.count = reduce_sum(counts);
  return summary;
}

// `PositionParams::count_positions`, with the arithmetic of each block in SIMD vectors.
void count_positions(const PositionParams params, int64_t segment) {
  constexpr int kBlockSize = 128;
  const int64_t stride = params.get_count_stride(segment);
  const auto [begin, size] = params.get_rows(segment);
  if (!params.stats.margin) return;  // Tested here, it does not keep `load` from vectorizing.
  const int64_t position_count = stride ? ceil_div(size, stride) : 0;
  const int32_t class_count = params.thresholds.class_count;
  for (int64_t start = 0; start < position_count; start += kBlockSize) {
    const int count = min(position_count - start, int64_t{kBlockSize});
    const int64_t first_row = begin + start * stride;
    int32_t is_valid[kBlockSize], confusion[kBlockSize], margin_counter[kBlockSize],
        threshold[kBlockSize];
    float probability[kBlockSize];
    const auto find_bins = [&](int64_t step) __attribute__((always_inline)) {
      for (int i = 0; i < count; ++i) {
        const auto bins = PositionBins::find(params.stats.load(first_row + i * step), class_count);
        is_valid[i] = bins.is_valid;
        confusion[i] = bins.confusion;
        margin_counter[i] = bins.margin_counter;
        threshold[i] = bins.threshold;
        probability[i] = bins.log_runner_up_probability;
      }
    };
    stride == 1 ? find_bins(1) : find_bins(stride);
    for (int i = 0; i < count; i += kStep)
      store(probability + i,
            exp_nonpositive(min(load_widened(probability + i, count - i), Floats{})));

    for (int i = 0; i < count; ++i) {
      const int64_t row = first_row + i * stride;
      if (!is_valid[i] || !params.has_target(segment, row)) continue;
      const PositionBins bins = {true,
                                 params.stats.given_label[row],
                                 confusion[i],
                                 margin_counter[i],
                                 threshold[i],
                                 params.stats.margin[row],
                                 0};
      params.count_position(bins, probability[i],
                            [](int64_t* counter, int64_t value) { *counter += value; });
    }
  }
}

}  // namespace

void record_positions(const PositionParams& params, const LaunchContext&) {
  constexpr int64_t kGrainRowCount = 2048;
  const int64_t task_count = params.batch_size * params.part_count;
  const int64_t grain_size = kGrainRowCount * task_count / (params.row_count + 1) + 1;
  parallel_for_chunks(ChunkedRange(task_count, grain_size), [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task)
      params.partials[task] = summarize_part(params, params.get_part(task));
  });
  const FlushSubnormals flush_subnormals;
  for (int64_t segment = 0; segment < params.batch_size; ++segment) {
    count_positions(params, segment);
    const PositionSummary summary = params.merge_parts(segment, /*rank=*/0, /*thread_count=*/1);
    params.finish_sample(segment, summary, /*should_store=*/true);
  }
}

}  // namespace fastbdr::FASTBDR_TARGET
