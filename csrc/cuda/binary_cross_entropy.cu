// Binary cross-entropy with logits, fused with its gradient and the sample table's update.
#include "cuda/kernels.h"
#include "cuda/loss_epilogue.cuh"
#include "cuda/sample_table.cuh"
#include "cuda/thread_group.cuh"

namespace fastbdr::cuda {
namespace {

__device__ float load_sample_weight(const BinaryCrossEntropyParams& params, int64_t row) {
  if (!params.table) return params.sample_weight ? params.sample_weight[row] : 1;
  const int64_t sample = params.table.index[row];
  return in_range(sample, params.table.sample_count) ? params.table.weight[sample] : 0;
}

// Stores the losses and gradients of this thread's labels, and returns their reduction.
template <class T, class acc_t = acc_type<T>>
__device__ BinaryRowState<acc_t, int> process_labels(const BinaryCrossEntropyParams& params,
                                                     ThreadGroup group, int64_t row) {
  const float sample_weight = load_sample_weight(params, row);
  const acc_t scale = acc_t(1 / params.get_denominator());
  BinaryRowState<acc_t, int> state;
  for (int label = group.get_rank(); label < params.label_count; label += group.size) {
    const auto load_operand = [&](const StridedMatrix& matrix) {
      return matrix.data ? *matrix.get_pointer<acc_t>(row, label) : acc_t{1};
    };
    const BinaryInputs<acc_t> inputs = {widen(*params.logits.get_pointer<T>(row, label)),
                                        load_operand(params.target), load_operand(params.weight),
                                        load_operand(params.pos_weight), sample_weight};
    const acc_t exponential = exp(inputs.get_negative_magnitude());
    const BinaryTerms<acc_t> terms(inputs, exponential, log(1 + exponential));
    const int64_t offset = row * params.label_count + label;
    if (params.losses) static_cast<acc_t*>(params.losses)[offset] = terms.loss;
    if (params.gradient) static_cast<acc_t*>(params.gradient)[offset] = terms.gradient * scale;
    state.add(terms, inputs.target, label);
  }
  return state;
}

template <class T>
__global__ void __launch_bounds__(kBlockThreads, 1)
    binary_cross_entropy_kernel(const __grid_constant__ BinaryCrossEntropyParams params,
                                Workspace* workspace, ThreadGroup group) {
  LossTotals totals;
  group.for_each_row(params.row_count, [&](int64_t row, bool is_active) {
    BinaryRowState<acc_type<T>, int> state;
    if (is_active) state = process_labels<T>(params, group, row);
    state = group.reduce(state);
    if (!is_active || group.get_rank() != 0) return;
    totals.loss += state.loss_sum;
    if (params.stats) params.stats.store(row, state.get_stats(params.label_count));
    if (!params.table) return;
    const float sample_weight = visit_sample(params.table, row);
    if (params.table_weights) params.table_weights[row] = sample_weight;
    claim_sample(params.table, row);
  });
  submit_totals<acc_type<T>>(params, totals, workspace);
}

}  // namespace

void binary_cross_entropy(const BinaryCrossEntropyParams& params, const LaunchContext& context) {
  const ThreadGroup group = ThreadGroup::select(params.row_count, params.label_count);
  const int block_count = group.count_blocks(params.row_count, params.label_count);
  dispatch_float_type(params.dtype, [&]<class T>(T) {
    launch_kernel(binary_cross_entropy_kernel<T>, block_count, context, params,
                  get_workspace(context), group);
    launch_epilogue<acc_type<T>>(params, block_count, context);
  });
}

}  // namespace fastbdr::cuda
