// Binary cross-entropy with logits for one label, or for a SIMD vector of labels.
//
// With logit z, target y, weight w and positive weight p,
//   loss     = w · [(1 − y) · softplus(z) + p · y · softplus(−z)],
//   ∂loss/∂z = w · [(1 − y) · σ(z) − p · y · σ(−z)].
// Both follow from exp(−|z|), so the forward pass writes the gradient too.
#pragma once

#include <cstdint>

#include "common/row_stats.h"

namespace fastbdr {

// A [row, label] operand. A stride of 0 broadcasts it.
struct StridedMatrix {
  const void* data = nullptr;
  int64_t row_stride = 0, label_stride = 0;

  template <class T>
  FASTBDR_INLINE const T* get_pointer(int64_t row, int64_t label) const {
    return static_cast<const T*>(data) + row * row_stride + label * label_stride;
  }
};

template <class V>
struct BinaryInputs {
  V logit, target, weight, pos_weight, sample_weight;

  FASTBDR_INLINE V get_negative_magnitude() const { return min(logit, -logit); }
};

template <class V>
struct BinaryTerms {
  V loss, gradient;  // 0 for a sample with weight 0, even if its logit is NaN
  V margin, nll;     // for the class nearer to the target, without weights

  // `exponential` is exp(−|z|), and `logarithm` is log(1 + exponential) with the sum rounded.
  FASTBDR_INLINE BinaryTerms(const BinaryInputs<V>& inputs, V exponential, V logarithm) {
    const V z = inputs.logit, y = inputs.target, sum = 1 + exponential;
    const V large_sigmoid = 1 / sum, small_sigmoid = exponential * large_sigmoid;
    // log1p, by a first-order correction for the rounding of the sum.
    const V log1p = logarithm + (exponential - (sum - 1)) * large_sigmoid;
    const V weight = inputs.sample_weight * inputs.weight;
    const V negative = weight * (1 - y), positive = weight * inputs.pos_weight * y;
    loss = negative * (max(z, V{}) + log1p) + positive * (max(-z, V{}) + log1p);
    gradient = z < 0 ? negative * small_sigmoid - positive * large_sigmoid
                     : negative * large_sigmoid - positive * small_sigmoid;
    loss = inputs.sample_weight != 0 ? loss : V{};
    gradient = inputs.sample_weight != 0 ? gradient : V{};
    margin = y > 0.5f ? -z : z;
    nll = max(margin, V{}) + log1p + (y - y);  // The last term propagates a NaN target.
  }
};

// The reduction over a sample's labels. Label j has the classes 2j (negative) and 2j + 1.
template <class V, class Ints>
struct BinaryRowState {
  V loss_sum = {}, nll_sum = {};
  V margin = {};                  // the largest
  Ints given_class = Ints{} - 1;  // of the first label with that margin; −1 before any label

  // Call in ascending order of `label`.
  FASTBDR_INLINE void add(const BinaryTerms<V>& terms, V target, Ints label) {
    loss_sum += terms.loss;
    nll_sum += terms.nll;
    const auto is_largest = (terms.margin > margin) | (given_class < 0);
    given_class = is_largest ? (target > 0.5f ? 2 * label + 1 : 2 * label) : given_class;
    margin = is_largest ? terms.margin : margin;
  }

  FASTBDR_INLINE void merge(const BinaryRowState& other) {
    if (other.given_class < 0) return;
    loss_sum += other.loss_sum;
    nll_sum += other.nll_sum;
    if (given_class < 0 || other.margin > margin ||
        (other.margin == margin && other.given_class < given_class)) {
      margin = other.margin;
      given_class = other.given_class;
    }
  }

  FASTBDR_INLINE RowStats get_stats(int64_t label_count) const {
    if (given_class < 0) return {};
    return {float(nll_sum / V(label_count)), float(margin), float(max(margin, -margin)),
            int32_t(given_class), int32_t(given_class ^ 1)};
  }
};

}  // namespace fastbdr
