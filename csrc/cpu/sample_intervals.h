// Confidence intervals for the rule's mean and threshold, from independent samples of the losses.
#pragma once

#include "cpu/float_sums.h"
#include "cpu/loss_block.h"
#include "cpu/threads.h"

namespace fastbdr::FASTBDR_TARGET {

// The moments of the samples' estimates.
struct SampleEstimates {
  Moments mean, threshold;

  void merge(const SampleEstimates& other) {
    mean.merge(other.mean);
    threshold.merge(other.threshold);
  }
};

// Applies the rule to a stratified sample: a run of losses at a hashed offset in each stratum.
inline SampleEstimates estimate_from_sample(FloatSpan losses, double alpha, uint64_t seed) {
  constexpr int kRunLength = 16;  // one cache line
  const uint64_t stratum_count = min<uint64_t>(losses.size() / 512, kBlockSize) / kRunLength;
  const uint64_t runs_per_stratum = losses.size() / kRunLength / stratum_count;
  alignas(kVectorBytes) float sample[kBlockSize];
  for (uint64_t stratum = 0; stratum < stratum_count; ++stratum) {
    uint64_t hash = (seed * stratum_count + stratum + 1) * 0x9e3779b97f4a7c15;
    hash = (hash ^ hash >> 29) * 0xbf58476d1ce4e5b9 >> 32;
    const uint64_t run = stratum * runs_per_stratum + (hash * runs_per_stratum >> 32);
    std::memcpy(sample + stratum * kRunLength, &losses[run * kRunLength],
                sizeof(float[kRunLength]));
  }
  const FloatSpan values(sample, stratum_count * kRunLength);
  const double mean = compute_float_sum(values) / static_cast<double>(values.size());
  const FloatTail tail(mean);
  const ShiftedSums sums = tail.compute_sums(values, mean);
  return {{1, mean, 0}, {1, tail.compute_threshold(sums, mean, values.size(), alpha).limit, 0}};
}

struct SampleIntervals {
  Interval mean, threshold;

  // They are not finite if a sample has a non-finite loss, or no tail.
  static SampleIntervals estimate(FloatSpan losses, double alpha) {
    constexpr int kSampleCount = 16;
    const SampleEstimates estimates = parallel_reduce(
        kSampleCount, [&](int64_t seed) { return estimate_from_sample(losses, alpha, seed); });
    // Four standard errors: with 15 degrees of freedom, about one interval in 900 misses.
    const auto to_interval = [](const Moments& moments) {
      return Interval::make(moments.mean, 4 * sqrt(moments.get_variance() / (kSampleCount - 1)));
    };
    return {to_interval(estimates.mean), to_interval(estimates.threshold)};
  }
};

}  // namespace fastbdr::FASTBDR_TARGET
