// `filter` and `analyze`, each as one cooperative launch with grid barriers between the passes.
#include <cub/block/block_scan.cuh>

#include "cuda/accumulators.cuh"
#include "cuda/grid.cuh"
#include "cuda/kernels.h"
#include "cuda/pack.cuh"
#include "cuda/sample_table.cuh"

namespace fastbdr::cuda {
namespace {

constexpr int kWidth = 4;

using Flags = Pack<uint8_t, kWidth>;

// The passes of the threshold rule. Each block processes one contiguous chunk of the losses, in
// tiles of `kPackCount` packs for each thread. A chunk of one tile stays in registers.
template <class T, int kPackCount>
class ThresholdPasses {
  using acc_t = acc_type<T>;

 public:
  __device__ ThresholdPasses(const ThresholdParams& params, Workspace* workspace,
                             int64_t chunk_size)
      : params_(params),
        workspace_(workspace),
        begin_(blockIdx.x * chunk_size),
        end_(min(begin_ + chunk_size, params.size)),
        has_one_tile_(chunk_size <= kPackCount * kPackStride) {
    if (has_one_tile_) load_tile(begin_ + threadIdx.x * kWidth);
  }

  __device__ SumMaxStats compute_sum_max() const {
    SumMaxAccumulator<acc_t> accumulator;
    for_each_loss([&](acc_t loss) { accumulator.add(loss); });
    return reduce_grid(accumulator.get_result(), workspace_->sum_max);
  }

  __device__ ShiftedSums compute_tail_sums(const Tail<acc_t>& tail) const {
    ShiftedSums sums;
    for_each_loss([&](acc_t loss) {
      if (is_finite(loss)) accumulate_tail(sums, tail, loss);
    });
    return reduce_grid(sums, workspace_->tail_sums);
  }

  // Also counts the histogram.
  __device__ AnalysisSums compute_analysis_sums(const Tail<acc_t>& tail,
                                                const AnalysisBuffers& buffers) const {
    const HistogramAccumulator<acc_t> histogram(buffers);
    const double loss_pivot = tail.mean(), error_pivot = compute_error(tail.mean());
    AnalysisSums sums;
    for_each_loss([&](acc_t loss) {
      if (!is_finite(loss)) return;
      accumulate_tail(sums.tail, tail, loss);
      accumulate(sums.loss, loss - loss_pivot);
      accumulate(sums.error, compute_error(loss) - error_pivot);
      histogram.add(loss);
    });
    histogram.finish();
    return reduce_grid(sums, workspace_->analysis_sums);
  }

  // Returns the number of losses that this thread kept.
  __device__ KeptCount write_mask(const Threshold& threshold) const {
    const acc_t limit = round_up<acc_t>(threshold.value);
    KeptCount kept_count;
    for_each_pack([&](int64_t first, const MaskedLosses& pack) {
      const int size = count_losses(first);
      Flags keep;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const acc_t loss = widen(pack.losses.values[i]);
        keep.values[i] = !pack.is_valid(i) || (is_finite(loss) && loss < limit);
        kept_count.value += i < size && keep.values[i];
        if (size < kWidth && i < size) params_.keep[first + i] = keep.values[i];
      }
      if (size == kWidth) *reinterpret_cast<Flags*>(params_.keep + first) = keep;
    });
    return kept_count;
  }

  // Returns the number of losses that this block and all earlier blocks kept.
  __device__ int64_t write_indices(KeptCount kept_count, int64_t* indices) const {
    constexpr int kPerThread = 8, kTile = kPerThread * kBlockThreads;
    using Scan = cub::BlockScan<int, kBlockThreads>;
    __shared__ typename Scan::TempStorage storage;
    __shared__ int tile_indices[kTile];  // for coalesced stores

    store_block_partial(kept_count, workspace_->kept_count);
    sync_grid();
    int64_t written = reduce_partials(workspace_->kept_count, blockIdx.x).value;
    for (int64_t tile = begin_; tile < end_; tile += kTile) {
      const int first = threadIdx.x * kPerThread;
      bool flags[kPerThread];
      int count = 0, rank, total;
      for (int i = 0; i < kPerThread; ++i) {
        count += flags[i] = tile + first + i < end_ && params_.keep[tile + first + i];
      }
      Scan(storage).ExclusiveSum(count, rank, total);
      for (int i = 0; i < kPerThread; ++i) {
        if (flags[i]) tile_indices[rank++] = first + i;
      }
      __syncthreads();
      for (int i = threadIdx.x; i < total; i += kBlockThreads)
        indices[written + i] = tile + tile_indices[i];
      written += total;
      __syncthreads();  // The next tile reuses the shared memory.
    }
    return written;
  }

 private:
  static constexpr int kPackStride = kBlockThreads * kWidth;

  // Consecutive losses. A byte of `mask` is 0 for padding, and past the chunk's end.
  struct MaskedLosses {
    Pack<T, kWidth> losses = {};
    uint32_t mask = 0;

    __device__ bool is_valid(int i) const { return mask & 0xffu << 8 * i; }
  };

  __device__ static void accumulate_tail(ShiftedSums& sums, const Tail<acc_t>& tail, acc_t loss) {
    if (loss > tail.mean()) accumulate(sums, tail.shift(double{loss}));
  }

  // The number of losses in the pack that begins at `first`.
  __device__ int count_losses(int64_t first) const {
    return static_cast<int>(min<int64_t>(end_ - first, kWidth));
  }

  __device__ MaskedLosses load_pack(int64_t first) const {
    const T* losses = static_cast<const T*>(params_.losses);
    const bool* mask = params_.mask;
    if (first + kWidth <= end_ && is_aligned<Pack<T, kWidth>>(losses) && is_aligned<Flags>(mask)) {
      return {Pack<T, kWidth>::load(losses + first),
              mask ? bit_cast<uint32_t>(Flags::load(mask + first)) : ~0u};
    }
    MaskedLosses pack;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (first + i >= end_) break;
      pack.losses.values[i] = losses[first + i];
      pack.mask |= uint32_t{!mask || mask[first + i]} << 8 * i;
    }
    return pack;
  }

  __device__ void load_tile(int64_t first) const {
#pragma unroll
    for (int i = 0; i < kPackCount; ++i) tile_[i] = load_pack(first + i * kPackStride);
  }

  // Calls `visit(i, pack)` for this thread's packs.
  template <class Visit>
  __device__ void for_each_pack(Visit visit) const {
#pragma unroll 1
    for (int64_t first = begin_ + threadIdx.x * kWidth; first < end_;) {
      if (!has_one_tile_) load_tile(first);
#pragma unroll
      for (int i = 0; i < kPackCount; ++i, first += kPackStride) {
        if (first < end_) visit(first, tile_[i]);
      }
    }
  }

  // Calls `visit(loss)` for those of this thread's losses that are not padding.
  template <class Visit>
  __device__ void for_each_loss(Visit visit) const {
    for_each_pack([&](int64_t, const MaskedLosses& pack) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (pack.is_valid(i)) visit(widen(pack.losses.values[i]));
      }
    });
  }

  const ThresholdParams& params_;
  Workspace* const workspace_;
  const int64_t begin_, end_;
  const bool has_one_tile_;
  mutable MaskedLosses tile_[kPackCount];
};

// The minimum number of resident blocks per multiprocessor, for __launch_bounds__.
constexpr int kThresholdResidentBlocks = 2;

template <class T>
__global__ void __launch_bounds__(kBlockThreads, kThresholdResidentBlocks)
    filter_kernel(const __grid_constant__ ThresholdParams params, Workspace* workspace,
                  int64_t chunk_size) {
  constexpr int kPackCount = sizeof(T) == sizeof(double) ? 3 : 6;  // as the registers allow
  const ThresholdPasses<T, kPackCount> passes(params, workspace, chunk_size);
  const Tail<acc_type<T>> tail(passes.compute_sum_max());
  passes.write_mask(tail.compute_threshold(passes.compute_tail_sums(tail), params.alpha));
}

// If an earlier kernel has run the first pass, `partial_count` is its block count; otherwise 0.
template <class T>
__global__ void __launch_bounds__(kBlockThreads, kThresholdResidentBlocks)
    analyze_kernel(const __grid_constant__ ThresholdParams params, Workspace* workspace,
                   int64_t chunk_size, const __grid_constant__ AnalysisBuffers buffers,
                   const __grid_constant__ TargetCheckParams target_check, int partial_count) {
  const ThresholdPasses<T, 2> passes(params, workspace, chunk_size);
  if (!partial_count) initialize_histogram(buffers);
  const SumMaxStats sum_max =
      partial_count ? reduce_partials(workspace->sum_max, partial_count) : passes.compute_sum_max();
  if (sum_max.nonfinite_count) check_targets(target_check);  // An invalid one has a NaN loss.
  const Tail<acc_type<T>> tail(sum_max);
  const AnalysisSums sums = passes.compute_analysis_sums(tail, buffers);
  const Threshold threshold = tail.compute_threshold(sums.tail, params.alpha);
  const KeptCount thread_kept_count = passes.write_mask(threshold);
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    const LossMoments moments = {sum_max, sums.loss.to_moments(tail.mean()),
                                 sums.error.to_moments(compute_error(tail.mean()))};
    *buffers.summary = SummaryStats::make(moments, threshold);
    buffers.counts->nonfinite_count = sum_max.nonfinite_count;
  }
  const int64_t kept_count = passes.write_indices(thread_kept_count, buffers.indices);
  if (blockIdx.x == gridDim.x - 1 && threadIdx.x == 0) buffers.counts->kept_count = kept_count;
}

int count_blocks(int64_t loss_count) {
  if (loss_count <= 16 * kBlockThreads) return 1;
  // A cooperative launch waits until all its blocks fit, so leave room for NCCL's kernels.
  const int multiprocessor_count = get_device_attribute(cudaDevAttrMultiProcessorCount);
  const int max_block_count = kThresholdResidentBlocks * multiprocessor_count * 3 / 4;
  return get_block_count(loss_count, kWidth * kBlockThreads,
                         min(max_block_count, kMaxCooperativeBlocks));
}

// Halves the grid until it fits, since a context may have only some of the multiprocessors.
template <class Kernel, class... Arguments>
void launch_passes(Kernel kernel, const ThresholdParams& params, const LaunchContext& context,
                   const Arguments&... arguments) {
  constexpr int kAlignment = kWarpSize * kWidth;
  for (int block_count = count_blocks(params.size);; block_count /= 2) {
    const int64_t chunk_size = ceil_div(params.size, block_count * kAlignment) * kAlignment;
    const cudaError_t error =
        try_launch_kernel(kernel, {block_count, /*cooperative=*/true}, context, params,
                          get_workspace(context), chunk_size, arguments...);
    if (error != cudaErrorCooperativeLaunchTooLarge) return check_cuda(error);
  }
}

}  // namespace

void filter(const ThresholdParams& params, const LaunchContext& context) {
  dispatch_float_type(params.dtype,
                      [&]<class T>(T) { launch_passes(filter_kernel<T>, params, context); });
}

void analyze(const ThresholdParams& params, const AnalysisBuffers& buffers,
             const LaunchContext& context) {
  finish_analysis(params, buffers, /*target_check=*/{}, /*partial_count=*/0, context);
}

void finish_analysis(const ThresholdParams& params, const AnalysisBuffers& buffers,
                     const TargetCheckParams& target_check, int partial_count,
                     const LaunchContext& context) {
  dispatch_float_type(params.dtype, [&]<class T>(T) {
    launch_passes(analyze_kernel<T>, params, context, buffers, target_check, partial_count);
  });
}

}  // namespace fastbdr::cuda
