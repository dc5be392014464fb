// Cross-entropy for one row, or for a SIMD vector of rows. A backend supplies the reductions over
// the classes.
//
// With logits x, target t, class weights w, sample weight s, label smoothing ε and C classes,
//   loss = s · [(1 − ε) · w[t] · nll(t) + ε/C · Σ w[c] · nll(c)],   nll(c) = log Σ exp(x) − x[c].
// Since ∂nll(c)/∂x[k] = softmax(x)[k] − [k = c], and with a = s · (1 − ε) · w[t] and b = s · ε/C,
//   ∂loss/∂x[k] = (a + b · Σ w) · softmax(x)[k] − b · w[k] − a · [k = t].
// So the backward pass needs the logits and four coefficients per row, but no stored softmax.
#pragma once

#include <cstdint>

#include "common/portable.h"

namespace fastbdr {

template <class V>
struct SoftmaxSums {
  V target_logit;        // x[t]
  V max_logit;           // max x
  V exp_sum;             // Σ exp(x − max_logit)
  V weighted_logit_sum;  // Σ w · (x − max_logit); only with label smoothing
};

// What the forward pass saves for each row, as a structure of arrays.
template <class V>
struct GradCoefficients {
  static constexpr int kFieldCount = 4;

  V max_logit;
  V exp_scale;        // the factor of exp(x − max_logit)
  V target_scale;     // a
  V smoothing_scale;  // b

  // `write(offset, value)` and `read(offset)` receive the offset of each field's array.
  template <class Write>
  FASTBDR_INLINE void store(int64_t row_count, Write write) const {
    write(0, max_logit);
    write(row_count, exp_scale);
    write(2 * row_count, target_scale);
    write(3 * row_count, smoothing_scale);
  }
  template <class Read>
  FASTBDR_INLINE static GradCoefficients load(int64_t row_count, Read read) {
    return {read(0), read(row_count), read(2 * row_count), read(3 * row_count)};
  }

  // Where this is false the gradient is exactly 0, even if the logits are NaN.
  FASTBDR_INLINE auto has_gradient(V grad_output) const {
    return (grad_output != 0) & ((target_scale != 0) | (smoothing_scale != 0));
  }

  FASTBDR_INLINE GradCoefficients scale_by(V factor) const {
    return {max_logit, exp_scale * factor, target_scale * factor, smoothing_scale * factor};
  }

  // `exponential` is exp(x − max_logit). At the target class, subtract `target_scale` as well.
  FASTBDR_INLINE V compute_gradient(V exponential, V class_weight) const {
    return exp_scale * exponential - smoothing_scale * class_weight;
  }
};

template <class V>
struct RowLoss {
  V nll;  // without weights or label smoothing
  V loss;
  GradCoefficients<V> coefficients;
};

template <class acc_t>
struct LabelSmoothing {
  acc_t target_mass;   // 1 − ε
  acc_t uniform_mass;  // ε/C

  FASTBDR_INLINE LabelSmoothing(double epsilon, int64_t class_count)
      : target_mass(acc_t(1 - epsilon)),
        uniform_mass(acc_t(epsilon / static_cast<double>(class_count))) {}

  FASTBDR_INLINE bool is_enabled() const { return uniform_mass != 0; }

  // `sample_weight` is 0 for an ignored row.
  template <class V>
  FASTBDR_INLINE RowLoss<V> compute_loss(const SoftmaxSums<V>& sums, V log_exp_sum, V target_weight,
                                         V sample_weight, acc_t class_weight_sum) const {
    const V nll = log_exp_sum + (sums.max_logit - sums.target_logit);
    const V target_scale = sample_weight * target_mass * target_weight;
    const V smoothing_scale = sample_weight * uniform_mass;
    V loss = target_scale * nll;
    if (is_enabled())
      loss += smoothing_scale * (log_exp_sum * class_weight_sum - sums.weighted_logit_sum);
    const V exp_scale = (target_scale + smoothing_scale * class_weight_sum) / sums.exp_sum;
    return {nll,
            sample_weight != 0 ? loss : V{},
            {sums.max_logit, exp_scale, target_scale, smoothing_scale}};
  }
};

struct LossTotals {
  double loss = 0;
  double weight = 0;  // the denominator of torch's mean: Σ w[t] over the rows that are not ignored

  FASTBDR_INLINE void merge(const LossTotals& other) {
    loss += other.loss;
    weight += other.weight;
  }
};

// The two largest logits among the classes other than the target.
template <class V, class Ints>
struct Top2Logits {
  V first, second;
  Ints first_class;  // the lowest class in a tie, and −1 if no logit exceeds −inf

  template <class acc_t>
  FASTBDR_INLINE static Top2Logits make_empty() {
    return {V{} - kInfinity<acc_t>, V{} - kInfinity<acc_t>, Ints{} - 1};
  }

  // Call in ascending order of `class_index`, with −inf as the target's logit.
  FASTBDR_INLINE void insert(V logit, Ints class_index) {
    second = max(min(logit, first), second);
    first_class = logit > first ? class_index : first_class;
    first = max(logit, first);
  }

  FASTBDR_INLINE void merge(const Top2Logits& other) {
    second = max(min(other.first, first), max(other.second, second));
    if (other.first > first || (other.first == first && other.first_class < first_class))
      first_class = other.first_class;
    first = max(other.first, first);
  }

  FASTBDR_INLINE V get_margin(V target_logit) const { return first - target_logit; }

  // The largest logit minus the second largest, the target's included.
  FASTBDR_INLINE V get_top2_gap(V target_logit) const {
    return target_logit > first ? target_logit - first : first - max(target_logit, second);
  }
};

}  // namespace fastbdr
