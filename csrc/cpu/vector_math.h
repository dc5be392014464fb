// Vectorized exp and log, accurate to a few ULP.
#pragma once

#include <limits>
#include <numbers>

#include "cpu/simd.h"

namespace fastbdr::FASTBDR_TARGET {

template <class acc_t>
struct PolynomialTraits;

template <>
struct PolynomialTraits<float> {
  // (exp(r) − 1) / r for |r| ≤ ln(2) / 2: a minimax fit, with exp(r) within 1.1e-7.
  static constexpr float kExp[] = {1, 0.49999228f, 0.16667116f, 0.04189055f, 0.008312478f};
  static constexpr int kLogTerms = 5;
  // Below this, exp would be subnormal, which is slow and negligible compared with exp(0).
  static constexpr float kMinArgument = -87;
};

template <>
struct PolynomialTraits<double> {
  static constexpr double kExp[] = {1,
                                    1. / 2,
                                    1. / 6,
                                    1. / 24,
                                    1. / 120,
                                    1. / 720,
                                    1. / 5040,
                                    1. / 40320,
                                    1. / 362880,
                                    1. / 3628800,
                                    1. / 39916800,
                                    1. / 479001600,
                                    1. / 6227020800};
  static constexpr int kLogTerms = 11;
  static constexpr double kMinArgument = -708;
};

template <class acc_t>
inline constexpr int kFractionBits = std::numeric_limits<acc_t>::digits - 1;

// exp(x) = power · (1 + remainder · series), with `power` a power of two, for |x| ≤ −kMinArgument.
template <class V>
struct ExpRangeReduction {
  V power, remainder, series;

  FASTBDR_INLINE explicit ExpRangeReduction(V x) {
    using acc_t = LaneOf<V>;
    using S = PolynomialTraits<acc_t>;
    using Bits = Vector<std::make_unsigned_t<LaneOf<IntsLike<V>>>, kWidth<V>>;
    // Adding this rounds to an integer, and leaves that in the low bits as a biased exponent.
    constexpr acc_t kRounder = acc_t(int64_t{3} << (kFractionBits<acc_t> - 1)) +
                               std::numeric_limits<acc_t>::max_exponent - 1;
    const V rounded = x * std::numbers::log2e_v<acc_t> + kRounder;
    const V exponent = rounded - kRounder;
    // A one-term ln(2) suffices: its error is smaller than the rounding error of x.
    remainder = x - exponent * std::numbers::ln2_v<acc_t>;
    power = bit_cast<V>(bit_cast<Bits>(rounded) << kFractionBits<acc_t>);

    // Horner's scheme in remainder², which halves the dependency chain.
    constexpr int kTerms = sizeof S::kExp / sizeof(acc_t);
    series = splat<V>(S::kExp[kTerms - 1]);
#pragma GCC unroll 8
    for (int term = kTerms - 3; term >= 0; term -= 2) {
      series = series * (remainder * remainder) + (remainder * S::kExp[term + 1] + S::kExp[term]);
    }
  }
};

// For x ≤ 0, −inf and NaN.
template <class V>
FASTBDR_INLINE V exp_nonpositive(V x) {
  const ExpRangeReduction<V> split(x);
  return x < PolynomialTraits<LaneOf<V>>::kMinArgument
             ? V{}
             : split.power * split.remainder * split.series + split.power;
}

#ifdef __AVX512F__
// exp(x) = 2^floor(t) · 2^f, with t = x · log2(e) and f = t − floor(t). Each factor of the
// decomposition takes one instruction, which also handles −inf and underflow.
FASTBDR_INLINE Floats exp_nonpositive(Floats x) {
  // (2^f − 1) / f for 0 ≤ f ≤ 1, highest order first: a minimax fit, with 2^f within 1e-7.
  constexpr float kCoefficients[] = {0.0018671302f, 0.009017031f, 0.055799913f, 0.24016444f,
                                     0.6931513f};
  const Floats t = x * std::numbers::log2e_v<float>;
  const Floats f = _mm512_maskz_reduce_ps(0xffff, t, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  Floats series = splat<Floats>(kCoefficients[0]);
  for (int term = 1; term < 5; ++term) series = series * f + kCoefficients[term];
  return _mm512_maskz_scalef_ps(0xffff, series * f + 1, t);
}
#endif

// 1 − exp(−loss), without cancellation for small losses.
template <class V>
FASTBDR_INLINE V one_minus_exp_neg(V loss) {
  using acc_t = LaneOf<V>;
  constexpr acc_t kMinArgument = PolynomialTraits<acc_t>::kMinArgument;
  const ExpRangeReduction<V> split(max(-loss, splat<V>(kMinArgument)));
  const V error = (1 - split.power) - split.power * split.remainder * split.series;
  return loss < kMinArgument ? splat<V>(-kInfinity<acc_t>) : error;
}

// For positive normal numbers and NaN. With x = m · 2^e and m within √2 of 1,
// log(x) = e · ln(2) + 2 · atanh((m − 1) / (m + 1)).
template <class V>
FASTBDR_INLINE V log_positive(V x) {
  using acc_t = LaneOf<V>;
  using Ints = IntsLike<V>;
  const Ints min_mantissa = bit_cast<Ints>(splat<V>(std::numbers::sqrt2_v<acc_t> / 2));
  // `x − x` below propagates NaN.
  const Ints bits = bit_cast<Ints>(max(x, splat<V>(std::numeric_limits<acc_t>::min())));
  const Ints exponent = (bits - min_mantissa) >> kFractionBits<acc_t>;
  const V m = bit_cast<V>(bits - exponent * (LaneOf<Ints>{1} << kFractionBits<acc_t>));

  const V s = (m - 1) / (m + 1);
  V series = x - x;
#pragma GCC unroll 16
  for (int term = PolynomialTraits<acc_t>::kLogTerms - 1; term >= 0; --term) {
    series = series * (s * s) + acc_t(2) / (2 * term + 1);
  }
  return __builtin_convertvector(exponent, V) * std::numbers::ln2_v<acc_t> + s * series;
}

}  // namespace fastbdr::FASTBDR_TARGET
