// The threshold rule of Bimodal Distribution Removal (Slade and Gedeon, 1993), in three passes:
//   1. SumMaxStats of the losses give their mean;
//   2. ShiftedSums of the tail, the losses above that mean, give the Threshold;
//   3. the losses below the threshold are kept.
// All sums are doubles, so that rounding cannot move a float across the mean or the threshold.
#pragma once

#include <cmath>
#include <cstdint>

#include "common/portable.h"

namespace fastbdr {

struct SumMaxStats {
  // With this scale, a sum of doubles cannot overflow.
  static constexpr double kSumScale = 0x1p-64;

  int64_t count = 0;  // of the finite losses; the sums and `max_loss` cover only these
  int64_t nonfinite_count = 0;
  double sum = 0;
  double scaled_sum = 0;
  double max_loss = -kInfinity<double>;

  FASTBDR_INLINE void merge(const SumMaxStats& other) {
    count += other.count;
    nonfinite_count += other.nonfinite_count;
    sum += other.sum;
    scaled_sum += other.scaled_sum;
    max_loss = max(max_loss, other.max_loss);
  }

  FASTBDR_INLINE double get_mean() const {
    const double n = static_cast<double>(count);
    return min(max_loss, is_finite(sum) ? sum / n : scaled_sum / n / kSumScale);
  }
};

// The parallel variance algorithm of Chan, Golub and LeVeque, which has no cancellation.
struct Moments {
  double count = 0;
  double mean = 0;
  double squared_sum = 0;  // of the deviations from the mean

  FASTBDR_INLINE void merge(const Moments& other) {
    if (other.count == 0) return;
    const double delta = other.mean - mean;
    const double fraction = other.count / (count + other.count);
    squared_sum += other.squared_sum + count * fraction * delta * delta;
    mean += delta * fraction;
    count += other.count;
  }

  FASTBDR_INLINE double get_variance() const { return squared_sum / count; }
};

// The shifted-data variance algorithm: sums of x − pivot. With one of the values as the pivot there
// is little cancellation, and the variance of equal values is exactly 0.
struct ShiftedSums {
  double count = 0;
  double sum = 0;
  double squared_sum = 0;

  FASTBDR_INLINE void merge(const ShiftedSums& other) {
    count += other.count;
    sum += other.sum;
    squared_sum += other.squared_sum;
  }

  FASTBDR_INLINE Moments to_moments(double pivot) const {
    if (count == 0) return {};
    const double mean = sum / count;
    return {count, pivot + mean, max(0.0, squared_sum - sum * mean)};
  }
};

// The result of the first pass of `analyze`.
struct LossMoments {
  SumMaxStats sum_max;
  Moments loss;
  Moments error;  // of 1 − exp(−loss)

  FASTBDR_INLINE void merge(const LossMoments& other) {
    sum_max.merge(other.sum_max);
    loss.merge(other.loss);
    error.merge(other.error);
  }
};

// The smallest acc_t that is not below `x`. For an acc_t y, y < round_up(x) if and only if y < x.
template <class acc_t>
FASTBDR_INLINE acc_t round_up(double x) {
  if constexpr (sizeof(acc_t) == sizeof(double)) {
    return x;
  } else {
    const float nearest = static_cast<float>(x);
    return nearest < x ? nextafterf(nearest, kInfinity<float>) : nearest;
  }
}

struct Threshold {
  double value = kInfinity<double>;
  double tail_mean = kNaN<double>;
  double tail_std = kNaN<double>;
};

// The losses above the mean. They are shifted by the maximum, and doubles are scaled by a power of
// two so that their squares cannot overflow.
template <class acc_t>
class Tail {
 public:
  FASTBDR_INLINE explicit Tail(const SumMaxStats& sum_max)
      : mean_(-round_up<acc_t>(-sum_max.get_mean())),
        max_(static_cast<acc_t>(sum_max.max_loss)),
        loss_count_(static_cast<double>(sum_max.count)) {
    if constexpr (sizeof(acc_t) == sizeof(double)) {
      const double magnitude = max(fabs(mean_), fabs(max_));
      if (is_finite(magnitude)) scale_ = ldexp(1.0, -ilogb(max(magnitude, 0x1p-1000)));
    }
  }

  // Rounded down, so that an acc_t exceeds this if and only if it exceeds the mean.
  FASTBDR_INLINE acc_t mean() const { return mean_; }
  FASTBDR_INLINE acc_t pivot() const { return max_; }

  template <class Doubles>
  FASTBDR_INLINE Doubles shift(Doubles loss) const {
    if constexpr (sizeof(acc_t) == sizeof(double)) return loss * scale_ - max_ * scale_;
    return loss - static_cast<double>(max_);
  }

  FASTBDR_INLINE Threshold compute_threshold(const ShiftedSums& sums, double alpha) const {
    // Only rounding can put every loss above the mean.
    if (sums.count == 0 || sums.count == loss_count_) return {};
    const Moments tail = sums.to_moments(0);
    const double deviation = sqrt(tail.get_variance());
    const double pivot = max_ * scale_;
    return {(pivot + (tail.mean + alpha * deviation)) / scale_, (pivot + tail.mean) / scale_,
            deviation / scale_};
  }

 private:
  acc_t mean_, max_;
  double loss_count_;
  double scale_ = 1;
};

// The results of `analyze`, in the order in which fastbdr/ops/analysis.py reads them.
struct SummaryStats {
  double threshold, mean, variance, normalized_variance, mean_error, tail_mean, tail_std;

  FASTBDR_INLINE static SummaryStats make(const LossMoments& moments, const Threshold& threshold) {
    const double mean_error = moments.error.count > 0 ? moments.error.mean : kNaN<double>;
    return {threshold.value,
            moments.sum_max.get_mean(),
            moments.loss.get_variance(),
            moments.error.get_variance(),
            mean_error,
            threshold.tail_mean,
            threshold.tail_std};
  }
};

}  // namespace fastbdr
