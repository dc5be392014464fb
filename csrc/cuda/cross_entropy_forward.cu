// The forward pass of cross-entropy: one read of the logits with an online softmax, fused with the
// sample table's update or with the threshold rule's first pass.
#include "cuda/accumulators.cuh"
#include "cuda/kernels.h"
#include "cuda/loss_epilogue.cuh"
#include "cuda/online_softmax.cuh"
#include "cuda/sample_table.cuh"

namespace fastbdr::cuda {
namespace {

// In a gathered row, the order of the sums depends on neither its address nor the batch size.
constexpr int kMaxGatheredCount = 32;

template <class T, bool kIsVectorized>
class RowForward {
  using acc_t = acc_type<T>;
  using Reader = RowReader<T, kIsVectorized>;

 public:
  __device__ RowForward(const CrossEntropyParams& params, const LabelSmoothing<acc_t>& smoothing,
                        ThreadGroup group)
      : params_(params), smoothing_(smoothing), group_(Reader::specialize(group)) {}

  // Call with the whole grid. Stores each row's outputs, and calls `accumulate(loss,
  // target_weight)` in one thread unless the row is ignored.
  template <class Accumulate>
  __device__ void run(Accumulate accumulate) const {
    const LogitsBatch& batch = params_.batch;
    group_.for_each_row(batch.row_count, [&](int64_t row, bool is_active) {
      const bool is_writer = is_active && group_.get_rank() == 0;
      const int64_t target = is_active ? batch.target[row] : params_.ignore_index;
      // Before the logits, so that the latencies overlap.
      const float sample_weight = is_writer ? visit_row(row) : 0;
      const bool is_ignored = target == params_.ignore_index;
      const int label = !is_ignored && in_range(target, batch.class_count) ? int(target) : -1;

      acc_t target_logit = 0;
      OnlineSoftmaxState<acc_t> state;
      if (label >= 0) {
        const Reader reader(batch, row);
        target_logit = reader.load_logit(label);
        state = reduce_chunks(reader, label, target_logit);
      }
      state = group_.reduce(state);
      if (!is_writer) return;

      RowResult result;
      if (label >= 0) {
        result = compute_result(row, label, target_logit, state, sample_weight);
      } else if (!is_ignored) {
        result = reject_target(batch.target[row]);
      }
      store_result(row, result, is_ignored);
      if (!is_ignored) accumulate(result.loss.loss, result.target_weight);
    });
  }

 private:
  struct RowResult {
    RowLoss<acc_t> loss = {};
    RowStats stats = {};
    acc_t target_weight = 0;
  };

  __device__ static acc_t get_pivot(acc_t target_logit) {
    return is_finite(target_logit) ? target_logit : 0;
  }

  __device__ acc_t get_class_weight(int c) const {
    const auto* class_weight = static_cast<const acc_t*>(params_.batch.class_weight);
    return class_weight ? class_weight[c] : 1;
  }

  // Returns the row's sample weight. With a table, also flags and claims the sample.
  __device__ float visit_row(int64_t row) const {
    if (!params_.table)
      return params_.sample_weight ? params_.sample_weight[row / params_.rows_per_sample] : 1;
    claim_sample(params_.table, row);
    return visit_sample(params_.table, row);
  }

  __device__ OnlineSoftmaxState<acc_t> reduce_chunks(const Reader& reader, int label,
                                                     acc_t target_logit) const {
    using RowChunk = typename Reader::RowChunk;
    ChunkReducer<acc_t, RowChunk> reducer(label, target_logit);
    const auto visit = [&](int first, const RowChunk& chunk) {
      reducer.add(first, chunk);
      if (!smoothing_.is_enabled()) return;
      const acc_t pivot = get_pivot(target_logit);
      if (!params_.batch.class_weight && reader.has_chunk(first)) {
#pragma unroll
        for (int i = 0; i < RowChunk::kSize; ++i) reducer.add_weighted(1, chunk[i] - pivot);
        return;
      }
#pragma unroll
      for (int i = 0; i < RowChunk::kSize; ++i) {
        if (reader.has_class(first + i))
          reducer.add_weighted(get_class_weight(first + i), chunk[i] - pivot);
      }
    };
    reader.for_each_chunk(group_, reader.get_address(), /*should_load=*/true, visit);
    return reducer.finish(/*needs_top2=*/bool(params_.stats));
  }

  __device__ RowResult compute_result(int64_t row, int label, acc_t target_logit,
                                      const OnlineSoftmaxState<acc_t>& state,
                                      acc_t sample_weight) const {
    const acc_t target_weight = get_class_weight(label);
    const acc_t pivot_offset = state.max_logit - get_pivot(target_logit);
    const SoftmaxSums<acc_t> sums = {
        target_logit, state.max_logit, state.exp_sum,
        state.weighted_logit_sum - state.class_weight_sum * pivot_offset};
    const float margin = float(state.top2.get_margin(target_logit));
    if (params_.is_masked(row, label, state.top2.first_class, margin)) sample_weight = 0;
    const RowLoss<acc_t> loss = smoothing_.template compute_loss<acc_t>(
        sums, log(state.exp_sum), target_weight, sample_weight, state.class_weight_sum);
    const RowStats stats = {float(loss.nll), margin, float(state.top2.get_top2_gap(target_logit)),
                            label, state.top2.first_class};
    return {loss, stats, target_weight};
  }

  // With a table the row gets no gradient, so the model is intact when the host throws.
  __device__ RowResult reject_target(int64_t target) const {
    constexpr acc_t kInvalid = kNaN<acc_t>;
    if (!params_.table) return {{kInvalid, kInvalid, {kInvalid, kInvalid, kInvalid, kInvalid}}};
    store_range_error(params_.table.status->error, RangeError::kTarget, target,
                      params_.batch.class_count);
    return {};
  }

  __device__ void store_result(int64_t row, const RowResult& result, bool is_ignored) const {
    if (params_.losses) static_cast<acc_t*>(params_.losses)[row] = result.loss.loss;
    if (params_.is_valid) params_.is_valid[row] = !is_ignored;
    if (params_.stats) params_.stats.store(row, result.stats);
    if (!params_.saved) return;
    result.loss.coefficients.store(params_.batch.row_count, [&](int64_t offset, acc_t value) {
      static_cast<acc_t*>(params_.saved)[offset + row] = value;
    });
  }

  const CrossEntropyParams& params_;
  const LabelSmoothing<acc_t>& smoothing_;
  const ThreadGroup group_;
};

template <class T, bool kIsVectorized>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks<T>)
    cross_entropy_forward_kernel(const __grid_constant__ CrossEntropyParams params,
                                 const __grid_constant__ LabelSmoothing<acc_type<T>> smoothing,
                                 Workspace* workspace, ThreadGroup group) {
  LossTotals totals;
  RowForward<T, kIsVectorized>(params, smoothing, group).run([&](double loss, double weight) {
    totals.merge({loss, weight});
  });
  submit_totals<acc_type<T>>(params, totals, workspace);
}

// The losses, and the first pass of their analysis.
template <class T, bool kIsVectorized>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks<T>)
    cross_entropy_sum_max_kernel(const __grid_constant__ CrossEntropyParams params,
                                 const __grid_constant__ AnalysisBuffers buffers,
                                 Workspace* workspace, ThreadGroup group) {
  using acc_t = acc_type<T>;
  const LabelSmoothing<acc_t> no_smoothing(/*epsilon=*/0, /*class_count=*/1);
  initialize_histogram(buffers);
  SumMaxAccumulator<acc_t> accumulator;
  RowForward<T, kIsVectorized>(params, no_smoothing, group).run([&](acc_t loss, acc_t) {
    accumulator.add(loss);
  });
  store_block_partial(accumulator.get_result(), workspace->sum_max);
}

}  // namespace

void cross_entropy_forward(const CrossEntropyParams& params, const LaunchContext& context) {
  dispatch_reader(params.batch, kMaxGatheredCount, [&]<class T>(T, auto is_vectorized) {
    constexpr bool kIsVectorized = decltype(is_vectorized)::value;
    using Reader = RowReader<T, kIsVectorized>;
    const LabelSmoothing<acc_type<T>> smoothing(params.label_smoothing, params.batch.class_count);
    const int block_count = Reader::count_blocks(params.batch);
    launch_kernel(cross_entropy_forward_kernel<T, kIsVectorized>, block_count, context, params,
                  smoothing, get_workspace(context), Reader::select_group(params.batch));
    launch_epilogue<acc_type<T>>(params, block_count, context);
  });
}

void analyze_logits(const CrossEntropyParams& loss, const ThresholdParams& threshold,
                    const AnalysisBuffers& buffers, const LaunchContext& context) {
  const LogitsBatch& batch = loss.batch;
  dispatch_reader(batch, kMaxGatheredCount, [&]<class T>(T, auto is_vectorized) {
    constexpr bool kIsVectorized = decltype(is_vectorized)::value;
    using Reader = RowReader<T, kIsVectorized>;
    const int block_count = min(Reader::count_blocks(batch), kMaxSumMaxBlocks);
    launch_kernel(cross_entropy_sum_max_kernel<T, kIsVectorized>, block_count, context, loss,
                  buffers, get_workspace(context), Reader::select_group(batch));
    const TargetCheckParams target_check = {batch.target, batch.row_count, batch.class_count,
                                            loss.ignore_index, &buffers.counts->error};
    finish_analysis(threshold, buffers, target_check, block_count, context);
  });
}

}  // namespace fastbdr::cuda
