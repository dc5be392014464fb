// Per-thread accumulators for the passes of the threshold rule.
#pragma once

#include "cuda/grid.cuh"

namespace fastbdr::cuda {

// One thread's SumMaxStats, in the narrowest sufficient types.
template <class acc_t>
struct SumMaxAccumulator {
  int count = 0, nonfinite_count = 0;
  double sum = 0, scaled_sum = 0;
  acc_t max_loss = -kInfinity<acc_t>;

  __device__ void add(acc_t loss) {
    if (!is_finite(loss)) return void(++nonfinite_count);
    ++count;
    sum += loss;
    if constexpr (sizeof(acc_t) == sizeof(double)) scaled_sum += loss * SumMaxStats::kSumScale;
    max_loss = max(loss, max_loss);
  }

  __device__ SumMaxStats get_result() const {
    return {count, nonfinite_count, sum, scaled_sum, max_loss};
  }
};

inline __device__ void accumulate(ShiftedSums& sums, double shifted) {
  sums.merge({1, shifted, shifted * shifted});
}

// Call with the whole grid, in the first pass of an analysis.
inline __device__ void initialize_histogram(const AnalysisBuffers& buffers) {
  for_each_in_grid(buffers.bins.count + 1, [&](int64_t i) {
    if (i == 0) *buffers.counts = {};
    if (i < buffers.bins.count) buffers.histogram[i] = 0;
    buffers.edges[i] = buffers.bins.get_edge(static_cast<int>(i));
  });
}

// The probability that a model with this cross-entropy gives to the wrong classes.
template <class acc_t>
__device__ acc_t compute_error(acc_t loss) {
  return -expm1(-loss);
}

// Every thread of the grid constructs one, adds its finite losses, and calls `finish`.
template <class acc_t>
class HistogramAccumulator {
 public:
  __device__ explicit HistogramAccumulator(const AnalysisBuffers& buffers) : buffers_(buffers) {
    for (int bin = threadIdx.x; bin < get_shared_bin_count(); bin += kBlockThreads)
      get_shared_counts()[bin] = 0;
    __syncthreads();
  }

  __device__ void add(acc_t loss) const {
    const Bins& bins = buffers_.bins;
    const int estimate =
        static_cast<int>(bins.logarithmic ? bins.estimate_bin<acc_t, acc_t>(log2(loss))
                                          : bins.estimate_bin<double, double>(loss));
    const int bin = bins.correct_bin(estimate, loss, buffers_.edges[estimate + 1]);
    if (bin < kSharedBins) {
      atomicAdd(get_shared_counts() + bin, 1u);
    } else {
      add_to_histogram(bin, 1);
    }
  }

  // Adds the block's counts to the histogram.
  __device__ void finish() const {
    __syncthreads();
    for (int bin = threadIdx.x; bin < get_shared_bin_count(); bin += kBlockThreads) {
      if (get_shared_counts()[bin]) add_to_histogram(bin, get_shared_counts()[bin]);
    }
  }

 private:
  static constexpr int kSharedBins = 1024;

  __device__ int get_shared_bin_count() const { return min(buffers_.bins.count, kSharedBins); }

  __device__ static unsigned* get_shared_counts() {
    __shared__ unsigned counts[kSharedBins];
    return counts;
  }

  __device__ void add_to_histogram(int bin, unsigned long long count) const {
    atomicAdd(reinterpret_cast<unsigned long long*>(buffers_.histogram + bin), count);
  }

  const AnalysisBuffers& buffers_;
};

}  // namespace fastbdr::cuda
