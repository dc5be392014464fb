// The backward pass of cross-entropy: one read of the logits, and one write of the gradient.
#include "cuda/kernels.h"
#include "cuda/row_reader.cuh"

namespace fastbdr::cuda {
namespace {

template <class T, bool kIsVectorized>
__device__ void store_row_gradient(const CrossEntropyBackwardParams& params, ThreadGroup group,
                                   int64_t row) {
  using acc_t = acc_type<T>;
  using Reader = RowReader<T, kIsVectorized>;
  const LogitsBatch& batch = params.batch;
  const auto* class_weight = static_cast<const acc_t*>(batch.class_weight);
  const auto* saved = static_cast<const acc_t*>(params.saved);
  const acc_t grad_output =
      static_cast<const acc_t*>(params.grad_output)[params.is_grad_output_per_row ? row : 0];
  const auto unscaled = GradCoefficients<acc_t>::load(
      batch.row_count, [&](int64_t offset) { return saved[offset + row]; });
  const bool has_gradient = unscaled.has_gradient(grad_output);
  const auto coefficients = unscaled.scale_by(grad_output * params.get_mean_scale<acc_t>());
  const int target = in_range(batch.target[row], batch.class_count) ? int(batch.target[row]) : -1;
  const Reader reader(batch, row);
  T* output = static_cast<T*>(params.grad_logits) + params.grad_layout.get_offset(row);
  const int64_t output_stride = kIsVectorized ? 1 : params.grad_layout.class_stride;

  T* next_output = output;
  const auto store_chunk = [&](int first, const typename Reader::RowChunk& chunk) {
    T gradients[Reader::kChunkSize];
    const auto compute_gradients = [&](auto get_class_weight) {
#pragma unroll
      for (int i = 0; i < Reader::kChunkSize; ++i) {
        const acc_t exponential = exp_nonpositive(chunk[i] - coefficients.max_logit);
        acc_t gradient = coefficients.compute_gradient(exponential, get_class_weight(first + i));
        if (i == target - first) gradient -= coefficients.target_scale;
        gradients[i] = narrow<T>(has_gradient ? gradient : 0);
      }
    };
    if (class_weight) {
      compute_gradients([&](int c) { return reader.has_class(c) ? class_weight[c] : 0; });
    } else {
      compute_gradients([](int) { return acc_t{1}; });
    }
    if constexpr (kIsVectorized) {
      next_output = output + first;
      if (reader.has_chunk(first)) {
        *reinterpret_cast<Chunk<T>*>(next_output) =
            Chunk<T>::make([&](int i) { return gradients[i]; });
        return;
      }
    }
#pragma unroll
    for (int i = 0; i < Reader::kChunkSize; ++i, next_output += output_stride) {
      if (reader.has_class(first + i)) *next_output = gradients[i];
    }
  };
  // Skipping a gathered row would save no memory traffic, since it shares its sectors.
  reader.for_each_chunk(group, output, has_gradient || !kIsVectorized, store_chunk);
}

template <class T, bool kIsVectorized>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks<T>)
    cross_entropy_backward_kernel(const __grid_constant__ CrossEntropyBackwardParams params,
                                  ThreadGroup group) {
  group = RowReader<T, kIsVectorized>::specialize(group);
  group.for_each_row(params.batch.row_count, [&](int64_t row, bool is_active) {
    if (is_active) store_row_gradient<T, kIsVectorized>(params, group, row);
  });
}

}  // namespace

void cross_entropy_backward(const CrossEntropyBackwardParams& params,
                            const LaunchContext& context) {
  // The L1 cache merges gathered loads, but not scattered stores.
  constexpr int kMaxGatheredCount = 4;
  dispatch_reader(params.batch, kMaxGatheredCount, [&]<class T>(T, auto is_vectorized) {
    constexpr bool kIsVectorized = decltype(is_vectorized)::value;
    using Reader = RowReader<T, kIsVectorized>;
    launch_kernel(cross_entropy_backward_kernel<T, kIsVectorized>,
                  Reader::count_blocks(params.batch), context, params,
                  Reader::select_group(params.batch));
  });
}

}  // namespace fastbdr::cuda
