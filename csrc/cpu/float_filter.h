// The fast paths of `filter`, for many finite float32 losses without a mask.
#pragma once

#include "common/backend.h"
#include "cpu/float_sums.h"
#include "cpu/loss_block.h"
#include "cpu/threads.h"
#ifdef __AVX2__
#include "cpu/single_pass_filter.h"
#endif

namespace fastbdr::FASTBDR_TARGET {

// Estimates the number of borderline losses from a systematic sample, less what chance explains.
inline double estimate_tie_size(FloatSpan losses, const FloatThreshold& result) {
  constexpr int kRunLength = 64, kStride = 31;  // a prime, so that periodic ties are sampled
  int64_t count = -2;
  for (size_t i = 0; i + kRunLength <= losses.size(); i += kStride * kRunLength)
    count += result.count_borderline(losses.subspan(i, kRunLength));
  return static_cast<double>(count * kStride);
}

inline bool filter_in_three_passes(FloatSpan losses, double alpha, bool* keep) {
  const ChunkedRange chunks(losses.size(), 2 * kBlockSize);
  const Sum sum = parallel_reduce_chunks(chunks, [&](int64_t begin, int64_t end) {
    return Sum{compute_float_sum(losses.subspan(begin, end - begin))};
  });
  const double mean = sum.value / static_cast<double>(losses.size());
  if (!is_finite(mean)) return false;

  const FloatTail tail(mean);
  const auto sum_tail = [&](int64_t begin, int64_t end) {
    return tail.compute_sums(losses.subspan(begin, end - begin), -round_up<float>(-mean));
  };
  const ShiftedSums sums = parallel_reduce_chunks(chunks, sum_tail, Order::kDescending);
  const FloatThreshold result = tail.compute_threshold(sums, mean, losses.size(), alpha);
  // The sample would miss a tie in a smaller tail.
  if (!result.is_finite() || sums.count < losses.size() / 32) return false;
  if (!result.accepts(estimate_tie_size(losses, result))) return false;

  parallel_for_chunks(chunks, [&](int64_t begin, int64_t end) {
    const float* __restrict source = losses.data();
    const float limit = result.limit;
    auto* const bytes = reinterpret_cast<uint8_t*>(keep);
    for (int64_t i = begin; i < end; ++i) bytes[i] = source[i] < limit;
  });
  return true;
}

// Returns whether the mask is complete. If not, the float64 passes must compute it.
inline bool try_float_filter(const ThresholdParams& params) {
  constexpr int64_t kMinSize = 1 << 15;
  if (params.dtype != DType::kFloat32 || params.mask || params.size < kMinSize) return false;
  const FloatSpan losses(static_cast<const float*>(params.losses), params.size);
#ifdef __AVX2__
  constexpr int64_t kMinSinglePassSize = 1'000'000;  // Below it, caches make three passes faster.
  if (params.size >= kMinSinglePassSize &&
      SinglePassFilter(losses, params.alpha, params.keep).run())
    return true;
#endif
  return filter_in_three_passes(losses, params.alpha, params.keep);
}

}  // namespace fastbdr::FASTBDR_TARGET
