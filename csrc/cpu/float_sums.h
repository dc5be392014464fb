// The threshold rule's sums in float32, which `filter` uses on large inputs: blocked summation with
// float64 across the blocks, and bounds on the errors of the resulting mean and threshold.
#pragma once

#include <bit>
#include <span>

#include "common/threshold.h"
#include "cpu/convert.h"

namespace fastbdr::FASTBDR_TARGET {

using FloatSpan = std::span<const float>;

inline constexpr int kGroupVectors = 4;  // independent operations, to hide their latency
inline constexpr int64_t kGroupSize = kGroupVectors * kLanes<float>;
inline constexpr int64_t kFloatSumSize = 64 * kGroupSize;  // the losses in one float32 sum
// Relative to the sum of the terms' magnitudes. Each term is rounded fewer than 128 times.
inline constexpr double kFloatSumError = 128 * 0x1p-24;

// A closed interval.
struct Interval {
  float low, high;

  static Interval make(double center, double radius) {
    return {round_up<float>(center - radius), -round_up<float>(-center - radius)};
  }

  bool is_finite() const { return fastbdr::is_finite(high - low); }
  bool contains(const Interval& other) const { return other.low >= low && other.high <= high; }

  FASTBDR_INLINE int32_t count(FloatSpan losses) const {
    int32_t total = 0;
    for (const float loss : losses) total += (loss >= low) & (loss <= high);
    return total;
  }
};

// The rule's result from float32 sums. The intervals contain the float64 mean and threshold.
struct FloatThreshold {
  Interval mean, threshold;
  float limit;  // The losses below this are kept.
  double tail_count;

  bool is_finite() const { return mean.is_finite() && threshold.is_finite(); }

  FASTBDR_INLINE int32_t count_borderline(FloatSpan losses) const {
    return mean.count(losses) + threshold.count(losses);
  }

  // Any large input has a few losses in the intervals. More than that are a tie with the mean or
  // the threshold, which only float64 sums can decide.
  bool accepts(double borderline_count) const { return borderline_count <= tail_count * 0x1p-10; }
};

// `x` rounded towards 0 to `bit_count` significant bits.
inline float truncate_significand(float x, int bit_count) {
  return std::bit_cast<float>(std::bit_cast<uint32_t>(x) & ~0u << (24 - bit_count));
}

FASTBDR_INLINE Floats add_group(const Floats (&x)[kGroupVectors]) {
  return x[0] + x[1] + (x[2] + x[3]);
}

FASTBDR_INLINE Doubles widen_and_add(Floats x) { return widen_part(x, 0) + widen_part(x, 1); }

// Calls `add(group)` for each kGroupVectors vectors, and `flush()` after each kFloatSumSize losses
// and at the end. The last group is padded with `fill_value`.
template <class Add, class Flush>
FASTBDR_INLINE void for_each_group(FloatSpan losses, float fill_value, Add add, Flush flush) {
  const auto add_from = [&](const float* source) __attribute__((always_inline)) {
    Floats group[kGroupVectors];
    for (int i = 0; i < kGroupVectors; ++i) group[i] = load(source + i * kLanes<float>);
    add(group);
  };
  const int64_t size = losses.size(), grouped_size = size / kGroupSize * kGroupSize;
  for (int64_t start = 0; start < grouped_size; start += kFloatSumSize) {
    const int64_t end = min(start + kFloatSumSize, grouped_size);
    for (int64_t i = start; i < end; i += kGroupSize) add_from(&losses[i]);
    flush();
  }
  if (grouped_size == size) return;
  float padded[kGroupSize];
  for (float& loss : padded) loss = fill_value;
  std::memcpy(padded, &losses[grouped_size], (size - grouped_size) * sizeof(float));
  add_from(padded);
  flush();
}

inline double compute_float_sum(FloatSpan losses) {
  Floats partial = {};
  Doubles sum = {};
  for_each_group(
      losses, 0, [&](const auto& group) { partial += add_group(group); },
      [&] { sum += widen_and_add(std::exchange(partial, Floats{})); });
  return reduce_sum(sum);
}

// The sums of the tail, shifted by a pivot near the mean.
class FloatTail {
 public:
  // With 16 significant bits in the pivot, most differences from it are exact.
  explicit FloatTail(float mean) : pivot_(truncate_significand(mean, 16)) {}

  float get_pivot() const { return pivot_; }

  // The sums of the losses above `mean`.
  ShiftedSums compute_sums(FloatSpan losses, float mean) const {
    const float pivot = pivot_;
    IntsLike<Floats> counts[kGroupVectors] = {};
    Floats partial = {}, squared_partials[kGroupVectors] = {};
    Doubles sum = {}, squared_sum = {};
    const auto add = [&](const auto& group) __attribute__((always_inline)) {
      Floats shifted[kGroupVectors];
      for (int i = 0; i < kGroupVectors; ++i) {
        shifted[i] = group[i] > mean ? group[i] - pivot : Floats{};
        counts[i] = group[i] > mean ? counts[i] + 1 : counts[i];
        squared_partials[i] += shifted[i] * shifted[i];
      }
      partial += add_group(shifted);
    };
    for_each_group(losses, mean, add, [&]() __attribute__((always_inline)) {
      sum += widen_and_add(std::exchange(partial, Floats{}));
      squared_sum += widen_and_add(add_group(squared_partials));
      for (Floats& squared_partial : squared_partials) squared_partial = Floats{};
    });
    const double count = reduce_sum(counts[0] + counts[1] + (counts[2] + counts[3]));
    return {count, reduce_sum(sum), reduce_sum(squared_sum)};
  }

  // The result is not finite if the tail is empty or constant, or its squares overflow or
  // underflow.
  FloatThreshold compute_threshold(const ShiftedSums& sums, double mean, int64_t loss_count,
                                   double alpha) const {
    const double tail_mean = sums.sum / sums.count, mean_square = sums.squared_sum / sums.count;
    const double deviation =
        mean_square > 0x1p-100 ? sqrt(mean_square - tail_mean * tail_mean) : kNaN<double>;
    const double threshold = pivot_ + (tail_mean + alpha * deviation);
    // Upper bounds on the mean magnitude of the losses, and on the threshold's condition number.
    const double magnitude = fabs(mean) + 2 * fabs(sums.sum) / static_cast<double>(loss_count);
    const double sensitivity = sqrt(mean_square) + alpha * 3 * mean_square / deviation;
    return {Interval::make(mean, kFloatSumError * magnitude),
            Interval::make(threshold, kFloatSumError * sensitivity), round_up<float>(threshold),
            sums.count};
  }

 private:
  float pivot_;
};

// A double that `parallel_reduce` can merge.
struct Sum {
  double value = 0;
  void merge(const Sum& other) { value += other.value; }
};

}  // namespace fastbdr::FASTBDR_TARGET
