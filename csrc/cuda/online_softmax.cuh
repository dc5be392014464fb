// The reductions over a row's classes, in one read of its logits.
#pragma once

#include <limits>

#include "cuda/row_reader.cuh"

namespace fastbdr::cuda {

template <class acc_t>
inline constexpr acc_t kLowest = std::numeric_limits<acc_t>::lowest();

// Online softmax (Milakov and Gimelshein, 2018): the running maximum, and the sum of exp(x − max),
// which is rescaled whenever the maximum grows.
template <class acc_t>
struct OnlineSoftmaxState {
  using Top2 = Top2Logits<acc_t, int>;

  acc_t max_logit = kLowest<acc_t>;  // finite, to avoid −inf − (−inf)
  acc_t exp_sum = 0;
  acc_t weighted_logit_sum = 0;  // Σ w · (x − pivot); only with label smoothing
  acc_t class_weight_sum = 0;    // only with label smoothing
  Top2 top2 = Top2::template make_empty<acc_t>();

  __device__ void update_max(acc_t candidate) {
    const acc_t previous_max = max_logit;
    max_logit = fmax(candidate, max_logit);
    exp_sum *= exp_nonpositive(previous_max - max_logit);
  }

  __device__ void merge(const OnlineSoftmaxState& other) {
    update_max(other.max_logit);
    exp_sum += other.exp_sum * exp_nonpositive(other.max_logit - max_logit);
    weighted_logit_sum += other.weighted_logit_sum;
    class_weight_sum += other.class_weight_sum;
    top2.merge(other.top2);
  }
};

// Reduces one thread's chunks of a row. Inserting each logit into a Top2Logits would take more time
// than loading it. So only each chunk's maximum is inserted, and the best chunk is searched last.
template <class acc_t, class RowChunk>
class ChunkReducer {
 public:
  __device__ ChunkReducer(int label, acc_t target_logit) : label_(label) {
    state_.max_logit = fmax(target_logit, state_.max_logit);
  }

  __device__ void add(int first_class, const RowChunk& chunk) {
    acc_t other_max = chunk[0];
#pragma unroll
    for (int i = 1; i < RowChunk::kSize; ++i) other_max = fmax(other_max, chunk[i]);
    if (unsigned(label_ - first_class) < RowChunk::kSize) [[unlikely]] {
      other_max = -kInfinity<acc_t>;
#pragma unroll
      for (int i = 0; i < RowChunk::kSize; ++i)
        other_max = fmax(other_max, get_other_logit(first_class, chunk, i));
    }
    if (other_max > state_.top2.first) best_chunk_ = chunk;
    state_.top2.insert(other_max, first_class);

    state_.update_max(other_max);
#pragma unroll
    for (int i = 0; i < RowChunk::kSize; ++i)
      state_.exp_sum += exp_nonpositive(chunk[i] - state_.max_logit);
  }

  // For label smoothing.
  __device__ void add_weighted(acc_t class_weight, acc_t shifted_logit) {
    state_.weighted_logit_sum += class_weight * shifted_logit;
    state_.class_weight_sum += class_weight;
  }

  // The result's `top2` is valid only with `needs_top2`.
  __device__ OnlineSoftmaxState<acc_t> finish(bool needs_top2) const {
    OnlineSoftmaxState<acc_t> state = state_;
    if (!needs_top2 || !(state.top2.first > -kInfinity<acc_t>)) return state;
    const int first_class = state_.top2.first_class;
    state.top2 = state.top2.template make_empty<acc_t>();
#pragma unroll
    for (int i = 0; i < RowChunk::kSize; ++i)
      state.top2.insert(get_other_logit(first_class, best_chunk_, i), first_class + i);
    state.top2.second = max(state_.top2.second, state.top2.second);
    return state;
  }

 private:
  __device__ acc_t get_other_logit(int first_class, const RowChunk& chunk, int i) const {
    return i == label_ - first_class ? -kInfinity<acc_t> : chunk[i];
  }

  const int label_;
  OnlineSoftmaxState<acc_t> state_;  // Its `top2` is of the chunks' maxima and first classes.
  RowChunk best_chunk_ = {};
};

}  // namespace fastbdr::cuda
