// The passes of `filter` and `analyze`, in parallel.
#include <cstring>

#include "cpu/compaction.h"
#include "cpu/float_filter.h"
#include "cpu/kernels.h"
#include "cpu/statistics.h"
#include "cpu/threads.h"

namespace fastbdr::FASTBDR_TARGET {
namespace {

template <class T>
class ThresholdPasses {
  using acc_t = acc_type<T>;

 public:
  explicit ThresholdPasses(const ThresholdParams& params)
      : params_(params), chunks_(params.size, 4 * kBlockSize) {}

  void filter() {
    const SumMaxStats sum_max =
        reduce_blocks([](const LossBlock<acc_t>& block) { return compute_sum_max(block); });
    const acc_t limit = round_up<acc_t>(compute_threshold(sum_max).value);
    parallel_for_chunks(chunks_,
                        [&](int64_t begin, int64_t end) { write_mask(begin, end, limit); });
  }

  void analyze(const AnalysisBuffers& buffers) {
    for (int i = 0; i <= buffers.bins.count; ++i) buffers.edges[i] = buffers.bins.get_edge(i);
    std::memset(buffers.histogram, 0, buffers.bins.count * sizeof(int64_t));
    const LossMoments moments = parallel_reduce_chunks(chunks_, [&](int64_t begin, int64_t end) {
      return compute_moments_and_histogram(begin, end, buffers);
    });
    const Threshold threshold = compute_threshold(moments.sum_max);
    const int64_t kept_count =
        write_mask_and_indices(round_up<acc_t>(threshold.value), buffers.indices);
    *buffers.summary = SummaryStats::make(moments, threshold);
    *buffers.counts = {kept_count, moments.sum_max.nonfinite_count, {}};
  }

 private:
  template <class ReduceBlock>
  auto reduce_blocks(ReduceBlock reduce_block) const {
    return parallel_reduce_chunks(chunks_, [&](int64_t begin, int64_t end) {
      decltype(reduce_block({})) total;
      for_each_block<T>(params_, begin, end, has_nonfinite_,
                        [&](const auto& block) { total.merge(reduce_block(block)); });
      return total;
    });
  }

  LossMoments compute_moments_and_histogram(int64_t begin, int64_t end,
                                            const AnalysisBuffers& buffers) const {
    uint32_t bin_counts[Bins::kMaxCount];
    std::memset(bin_counts, 0, buffers.bins.count * sizeof(uint32_t));
    LossMoments moments;
    for_each_block<T>(params_, begin, end, has_nonfinite_, [&](const auto& block) {
      moments.merge(compute_moments(block));
      count_bins(block, buffers.bins, buffers.edges, bin_counts);
    });
    for (int bin = 0; bin < buffers.bins.count; ++bin) {
      if (bin_counts[bin])
        __atomic_fetch_add(buffers.histogram + bin, bin_counts[bin], __ATOMIC_RELAXED);
    }
    return moments;
  }

  Threshold compute_threshold(const SumMaxStats& sum_max) {
    has_nonfinite_ = sum_max.nonfinite_count > 0;
    if (sum_max.count == 0) return {};
    const Tail<acc_t> tail(sum_max);
    return tail.compute_threshold(reduce_blocks([&](const LossBlock<acc_t>& block) {
                                    return compute_tail_sums(block, tail);
                                  }),
                                  params_.alpha);
  }

  void write_mask(int64_t begin, int64_t end, acc_t limit) const {
    ThresholdParams unmasked = params_;
    unmasked.mask = nullptr;
    for_each_block<T>(unmasked, begin, end, has_nonfinite_, [&](const auto& block) {
      const acc_t* __restrict losses = block.losses;
      const int64_t size = block.size;
      auto* keep = reinterpret_cast<uint8_t*>(params_.keep) + block.start;
      if (params_.mask) {
        const auto* mask = reinterpret_cast<const uint8_t*>(params_.mask) + block.start;
        for (int64_t i = 0; i < size; ++i) keep[i] = (losses[i] < limit) | !mask[i];
      } else {
        for (int64_t i = 0; i < size; ++i) keep[i] = losses[i] < limit;
      }
    });
  }

  int64_t write_mask_and_indices(acc_t limit, int64_t* indices) const {
    int64_t offsets[ChunkedRange::kMaxChunks + 1];
    offsets[0] = 0;
    parallel_for(chunks_.count(), [&](int64_t chunk) {
      write_mask(chunks_.begin(chunk), chunks_.end(chunk), limit);
      offsets[chunk + 1] = count_true(params_.keep, chunks_.begin(chunk), chunks_.end(chunk));
    });
    for (int64_t chunk = 0; chunk < chunks_.count(); ++chunk) offsets[chunk + 1] += offsets[chunk];
    parallel_for(chunks_.count(), [&](int64_t chunk) {
      write_true_indices(params_.keep, chunks_.begin(chunk), chunks_.end(chunk),
                         indices + offsets[chunk], indices + offsets[chunk + 1]);
    });
    return offsets[chunks_.count()];
  }

  const ThresholdParams& params_;
  const ChunkedRange chunks_;
  bool has_nonfinite_ = false;  // known after the first pass
};

}  // namespace

void filter_losses(const ThresholdParams& params) {
  if (try_float_filter(params)) return;
  dispatch_float_type(params.dtype, [&]<class T>(T) { ThresholdPasses<T>(params).filter(); });
}

void analyze_losses(const ThresholdParams& params, const AnalysisBuffers& buffers) {
  dispatch_float_type(params.dtype,
                      [&]<class T>(T) { ThresholdPasses<T>(params).analyze(buffers); });
}

}  // namespace fastbdr::FASTBDR_TARGET
