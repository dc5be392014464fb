// The threshold rule's sums and the histogram, for one block of losses.
#pragma once

#include <numbers>

#include "common/bins.h"
#include "common/threshold.h"
#include "cpu/compress_store.h"
#include "cpu/loss_block.h"
#include "cpu/vector_math.h"

namespace fastbdr::FASTBDR_TARGET {

template <class acc_t>
SumMaxStats compute_finite_sum_max(const LossBlock<acc_t>& block) {
  using V = Vector<acc_t>;
  Doubles sums[kParts<acc_t>] = {}, scaled_sum = {};
  V max_loss = splat<V>(-kInfinity<acc_t>);
  IntsLike<V> counts = {};
  block.for_each_vector(kNaN<acc_t>, [&](V losses) {
    const auto finite = is_finite(losses);
    counts = finite ? counts + 1 : counts;
    max_loss = max(finite ? losses : max_loss, max_loss);
    losses = finite ? losses : V{};
    for (int part = 0; part < kParts<acc_t>; ++part) sums[part] += widen_part(losses, part);
    // A sum of floats cannot overflow a double.
    if constexpr (kParts<acc_t> == 1) scaled_sum += losses * SumMaxStats::kSumScale;
  });
  double sum = 0;
  for (const Doubles& part : sums) sum += reduce_sum(part);
  const int64_t count = reduce_sum(counts);
  return {count, block.size - block.padding_count - count, sum, reduce_sum(scaled_sum),
          reduce_max(max_loss)};
}

// The fast path assumes that every loss is finite, and a finite sum confirms that.
template <class acc_t>
SumMaxStats compute_sum_max(const LossBlock<acc_t>& block) {
  using V = Vector<acc_t>;
  constexpr int kAccumulatorCount = 4, kStep = kAccumulatorCount * kLanes<double>;
  const int64_t vectorized_size = block.size / kStep * kStep;
  if (block.padding_count || vectorized_size == 0) return compute_finite_sum_max(block);

  // Independent accumulators hide the latency of the additions.
  Doubles sums[kAccumulatorCount] = {};
  V max_loss = load(block.losses);
  for (const acc_t* losses = block.losses; losses < block.losses + vectorized_size;
       losses += kStep) {
    V local_max = load(losses);
    for (int i = kLanes<acc_t>; i < kStep; i += kLanes<acc_t>)
      local_max = max(local_max, load(losses + i));
    max_loss = max(max_loss, local_max);
    for (int i = 0; i < kAccumulatorCount; ++i)
      sums[i] += load_doubles(losses + i * kLanes<double>);
  }
  const double sum = reduce_sum(sums[0] + sums[1] + (sums[2] + sums[3]));
  if (!is_finite(sum)) return compute_finite_sum_max(block);

  SumMaxStats sum_max = {vectorized_size, 0, sum, sum * SumMaxStats::kSumScale,
                         reduce_max(max_loss)};
  if (vectorized_size < block.size)
    sum_max.merge(compute_finite_sum_max<acc_t>(
        {block.losses + vectorized_size, block.size - vectorized_size, 0, 0}));
  return sum_max;
}

// The block must not contain +inf.
template <class acc_t>
ShiftedSums compute_tail_sums(const LossBlock<acc_t>& block, const Tail<acc_t> tail) {
  constexpr int kAccumulatorCount = 4, kStep = kAccumulatorCount * kLanes<double>;
  alignas(kVectorBytes) acc_t tail_losses[kBlockSize + kStep];
  // The pivot adds nothing to the sums, so it serves as padding.
  CompressStore<acc_t> compressor(tail_losses, tail.mean(), tail.pivot());
  // Unrolled loads, since each would otherwise wait for the address of the preceding store.
  block.template for_each_vector<8>(kNaN<acc_t>,
                                    [&](Vector<acc_t> losses) { compressor.add(losses); });
  for (int i = 0; i < kStep; ++i) tail_losses[compressor.get_stored_count() + i] = tail.pivot();

  Doubles sums[kAccumulatorCount] = {}, squared_sum[kAccumulatorCount] = {};
  for (int64_t i = 0; i < compressor.get_stored_count(); i += kStep) {
#pragma GCC unroll 4
    for (int j = 0; j < kAccumulatorCount; ++j) {
      const Doubles shifted = tail.shift(load_doubles(tail_losses + i + j * kLanes<double>));
      sums[j] += shifted;
      squared_sum[j] += shifted * shifted;
    }
  }
  return {static_cast<double>(compressor.get_selected_count()),
          reduce_sum(sums[0] + sums[1] + (sums[2] + sums[3])),
          reduce_sum(squared_sum[0] + squared_sum[1] + (squared_sum[2] + squared_sum[3]))};
}

template <class acc_t>
struct ShiftedSumLanes {
  double pivot;
  Doubles sum = {}, squared_sum = {};

  FASTBDR_INLINE void add(Vector<acc_t> values) {
    for (int part = 0; part < kParts<acc_t>; ++part) {
      const Doubles shifted = widen_part(values, part) - pivot;
      sum += shifted;
      squared_sum += shifted * shifted;
    }
  }

  FASTBDR_INLINE Moments to_moments(int64_t count) const {
    return ShiftedSums{static_cast<double>(count), reduce_sum(sum), reduce_sum(squared_sum)}
        .to_moments(pivot);
  }
};

template <class acc_t>
LossMoments compute_moments(const LossBlock<acc_t>& block) {
  using V = Vector<acc_t>;
  const SumMaxStats sum_max = compute_sum_max(block);
  if (sum_max.count == 0) return {sum_max, {}, {}};

  const V pivot = splat<V>(acc_t(sum_max.max_loss));
  ShiftedSumLanes<acc_t> loss = {sum_max.max_loss}, error = {one_minus_exp_neg(pivot)[0]};
  block.for_each_vector(kNaN<acc_t>, [&](V losses) {
    losses = is_finite(losses) ? losses : pivot;
    loss.add(losses);
    error.add(one_minus_exp_neg(losses));
  });
  return {sum_max, loss.to_moments(sum_max.count), error.to_moments(sum_max.count)};
}

template <class acc_t>
void count_bins(const LossBlock<acc_t>& block, const Bins bins, const double* edges,
                uint32_t* counts) {
  using V = Vector<acc_t>;
  int32_t estimates[kBlockSize];
  int32_t* next = estimates;
  const auto store_estimates = [&]<class Lanes>(Lanes positions) {
    const Lanes estimate = bins.estimate_bin<Lanes, LaneOf<Lanes>>(positions);
    store(next, __builtin_convertvector(estimate, Vector<int32_t, kWidth<Lanes>>));
    next += kWidth<Lanes>;
  };
  block.for_each_vector(0, [&](V losses) {
    if (bins.logarithmic)
      return store_estimates(log_positive(losses) * std::numbers::log2e_v<acc_t>);
    for (int part = 0; part < kParts<acc_t>; ++part) store_estimates(widen_part(losses, part));
  });
  for (int64_t i = 0; i < block.size; ++i) {
    const acc_t loss = block.losses[i];
    if (is_finite(loss)) ++counts[bins.correct_bin(estimates[i], loss, edges[estimates[i] + 1])];
  }
}

}  // namespace fastbdr::FASTBDR_TARGET
