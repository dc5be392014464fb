// `filter` in one read of the losses. As in Floyd and Rivest's selection, samples give intervals
// for the mean and the threshold. The pass applies their midpoints, and sets aside the candidates:
// the few percent of the losses that are in either interval. Only those can be on the wrong side of
// a midpoint, and they are corrected afterwards.
#pragma once

#include <memory>
#include <numeric>

#include "cpu/buffer_pool.h"
#include "cpu/byte_codes.h"
#include "cpu/compress_store.h"
#include "cpu/sample_intervals.h"

namespace fastbdr::FASTBDR_TARGET {

// Prefetches a stream into the L2 cache, so that its transfer also overlaps the loops that do not
// read it.
class StreamPrefetcher {
 public:
  StreamPrefetcher(const void* stream, int distance_bytes)
      : address_(reinterpret_cast<uintptr_t>(stream) + distance_bytes) {}

  FASTBDR_INLINE void advance(int vector_count) {
    for (int i = 0; i < vector_count; ++i, address_ += kVectorBytes)
      __builtin_prefetch(reinterpret_cast<void*>(address_), 0, 2);
  }

 private:
  uintptr_t address_;
};

class SinglePassFilter {
 public:
  SinglePassFilter(FloatSpan losses, double alpha, bool* keep)
      : losses_(losses),
        alpha_(alpha),
        keep_(keep),
        chunks_(losses.size(), 16 * kBlockSize),
        capacity_(chunks_.end(0) / 16 + kFloatSumSize),
        intervals_(SampleIntervals::estimate(losses, alpha)),
        tail_(std::midpoint(intervals_.mean.low, intervals_.mean.high)),
        // 8 bits, so that its product with the pivot is exact.
        scale_(truncate_significand(126 / (intervals_.threshold.high - tail_.get_pivot()), 8)),
        offset_(scale_ * tail_.get_pivot()) {}

  // Returns whether the mask is complete: an interval can miss, or contain too many losses.
  bool run() {
    if (!choose_code_ranges()) return false;
    const int64_t slot_count = capacity_ * chunks_.count();
    const std::unique_ptr<PooledBuffer, decltype(&release_buffer)> buffer(
        acquire_buffer(slot_count * (sizeof(float) + sizeof(uint32_t))), release_buffer);
    candidate_losses_ = static_cast<float*>(buffer->data);
    candidate_offsets_ = reinterpret_cast<uint32_t*>(candidate_losses_ + slot_count);

    const auto [scaled_sum, scaled_tail] =
        parallel_reduce(chunks_.count(), [&](int64_t chunk) { return scan_chunk(chunk); });
    const double scale = scale_, mean = tail_.get_pivot() + scaled_sum / scale / losses_.size();
    // The second test shows that `quantize` saw no value of 2³¹ or more.
    if (!is_finite(mean) || !(scaled_tail.squared_sum < 0x1p61)) return false;

    ShiftedSums sums = {scaled_tail.count, scaled_tail.sum / scale,
                        scaled_tail.squared_sum / scale / scale};
    sums.merge(parallel_reduce(chunks_.count(), [&](int64_t chunk) {
      return correct_tail(chunk, -round_up<float>(-mean));
    }));
    const FloatThreshold result = tail_.compute_threshold(sums, mean, losses_.size(), alpha_);
    if (!intervals_.mean.contains(result.mean) || !intervals_.threshold.contains(result.threshold))
      return false;
    const auto finish_chunk = [&](int64_t chunk) {
      correct_mask(chunk, result.limit);
      return Sum{double(result.count_borderline(get_candidates(chunk)))};
    };
    return result.accepts(parallel_reduce(chunks_.count(), finish_chunk).value);
  }

 private:
  static constexpr int64_t kBlockGroups = 32;
  static_assert(kBlockGroups * kGroupSize <= kFloatSumSize);

  // Of the scaled losses. The tail's count omits the candidates.
  struct ScaledSums {
    double sum = 0;
    ShiftedSums tail;

    void merge(const ScaledSums& other) {
      sum += other.sum;
      tail.merge(other.tail);
    }
  };

  // Maps the pivot to 0, and the top of the threshold's interval to about 126.
  FASTBDR_INLINE float scale_loss(float loss) const { return fmaf(loss, scale_, -offset_); }

  bool choose_code_ranges() {
    const float mean_radius =
        max(-scale_loss(intervals_.mean.low), scale_loss(intervals_.mean.high));
    const float low = scale_loss(intervals_.threshold.low);
    const float high = scale_loss(intervals_.threshold.high);
    if (!(mean_radius >= 0 && mean_radius + 1 < low && low <= high && high < 127)) return false;
    mean_codes_ = {int8_t(-mean_radius), int8_t(mean_radius)};
    threshold_codes_ = {int8_t(low), int8_t(high)};
    first_removed_code_ = int8_t((low + high + 1) / 2);
    return true;
  }

  FloatSpan get_candidates(int64_t chunk) const {
    return {candidate_losses_ + chunk * capacity_, candidate_counts_[chunk]};
  }

  // The sum is NaN if the candidates exceed the capacity. Each stage has its own loop over a block,
  // since in one loop their dependency chain would be longer than the processor can overlap.
  ScaledSums scan_chunk(int64_t chunk) {
    const int64_t size = chunks_.end(chunk) - chunks_.begin(chunk);
    const float* const losses = &losses_[chunks_.begin(chunk)];
    auto* const keep = reinterpret_cast<int8_t*>(keep_) + chunks_.begin(chunk);
    float* const candidates = candidate_losses_ + chunk * capacity_;
    uint32_t* const offsets = candidate_offsets_ + chunk * capacity_;
    StreamPrefetcher prefetcher(losses, 16384);  // It advances by kGroupVectors for each group.
    ScaledSums sums;
    int64_t count = 0, start = 0;
    while (const int64_t group_count = min((size - start) / kGroupSize, kBlockGroups)) {
      if (count + kFloatSumSize >= capacity_) return {kNaN<double>, {}};
      Codes codes[kBlockGroups];
      uint64_t candidate_bits[kBlockGroups];
      sums.merge(quantize_block(losses + start, group_count, codes, prefetcher));
      sums.tail.count +=
          classify_block(codes, group_count, keep + start, candidate_bits, prefetcher);
      uint32_t* offsets_end = offsets + count;
      for (int64_t group = 0; group < group_count; ++group, start += kGroupSize) {
        prefetcher.advance(1);
        offsets_end = append_set_bits(candidate_bits[group], start, offsets_end);
      }
      const int64_t new_count = offsets_end - offsets;
#pragma GCC unroll 4
      for (; count < new_count; ++count) candidates[count] = losses[offsets[count]];
    }
    for (; start < size; ++start, ++count) {  // The input's last losses are all candidates.
      const double scaled = scale_loss(losses[start]), excess = max(scaled, 0.0);
      sums.merge({scaled, {0, excess, excess * excess}});
      keep[start] = scaled < first_removed_code_;
      offsets[count] = start;
      candidates[count] = losses[start];
    }
    candidate_counts_[chunk] = count;
    return sums;
  }

  // Returns the sums without the tail's count.
  FASTBDR_INLINE ScaledSums quantize_block(const float* losses, int64_t group_count, Codes* codes,
                                           StreamPrefetcher& prefetcher) const {
    const float scale = scale_, offset = offset_;
    Floats sum = {}, tail_sum = {}, squared_sums[kGroupVectors] = {};
    for (int64_t group = 0; group < group_count; ++group, losses += kGroupSize) {
      Floats scaled[kGroupVectors], excess[kGroupVectors];
      prefetcher.advance(2);
      for (int i = 0; i < kGroupVectors; ++i) {
        scaled[i] = multiply_subtract(load(losses + i * kLanes<float>), scale, offset);
        excess[i] = max(scaled[i], Floats{});
        squared_sums[i] += excess[i] * excess[i];
      }
      sum += add_group(scaled);
      tail_sum += add_group(excess);
      codes[group] = quantize(scaled);
    }
    const auto total = [](Floats partial) { return reduce_sum(widen_and_add(partial)); };
    return {total(sum), {0, total(tail_sum), total(add_group(squared_sums))}};
  }

  // Writes the mask and each group's candidates. Returns the tail's count without the candidates.
  FASTBDR_INLINE int64_t classify_block(const Codes* codes, int64_t group_count, int8_t* keep,
                                        uint64_t* candidate_bits,
                                        StreamPrefetcher& prefetcher) const {
    // Copies, since a store to `keep` could alias the members.
    const CodeRange mean_codes = mean_codes_, threshold_codes = threshold_codes_;
    const int8_t first_removed_code = first_removed_code_;
    int64_t tail_count = group_count * kGroupSize;
    for (int64_t i = 0; i < group_count; ++i) {
      const Codes group = codes[i];
      prefetcher.advance(1);
      __builtin_prefetch(keep + (i + kBlockGroups) * kGroupSize, 1);
      store(keep + i * kGroupSize, group < first_removed_code ? splat<Codes>(1) : Codes{});
      const uint64_t bits = candidate_bits[i] =
          mean_codes.get_membership_bits(group) | threshold_codes.get_membership_bits(group);
      tail_count -= std::popcount(bits | get_sign_bits(group));
    }
    return tail_count;
  }

  // Appends `base` plus the index of each set bit, in batches that make the branch predictable.
  FASTBDR_INLINE static uint32_t* append_set_bits(uint64_t bits, uint32_t base, uint32_t* output) {
    constexpr int kBatchSize = 4;
    // Volatile, or GCC would assemble each batch in a vector, which is slower.
    volatile uint32_t* next = output;
    uint32_t* const end = output + std::popcount(bits);
    do {
      for (int i = 0; i < kBatchSize; ++i, bits &= bits - 1) *next++ = base + _tzcnt_u64(bits);
    } while (__builtin_expect(bits != 0, false));
    return end;
  }

  // Returns what the tail's sums gain from the chunk's candidates, when `mean` replaces the pivot.
  ShiftedSums correct_tail(int64_t chunk, float mean) const {
    const ShiftedSums actual = tail_.compute_sums(get_candidates(chunk), mean);
    const ShiftedSums added = tail_.compute_sums(get_candidates(chunk), tail_.get_pivot());
    return {actual.count, actual.sum - added.sum, actual.squared_sum - added.squared_sum};
  }

  // Inverts the mask of the candidates that the pass put on the wrong side of `limit`.
  void correct_mask(int64_t chunk, float limit) const {
    const FloatSpan losses = get_candidates(chunk);
    uint32_t* const offsets = candidate_offsets_ + chunk * capacity_;
    uint32_t* end = offsets;
    const float scale = scale_, offset = offset_, first_removed = first_removed_code_;
    for (int64_t i = 0; i < std::ssize(losses); i += kLanes<float>) {
      const int64_t count = min<int64_t>(losses.size() - i, kLanes<float>);
      const Floats loss = load_widened(&losses[i], count);
      const unsigned is_wrong =
          get_less_bits(loss, splat<Floats>(limit)) ^
          get_less_bits(multiply_subtract(loss, scale, offset), splat<Floats>(first_removed));
      const unsigned bits = _bzhi_u32(is_wrong, count);
      store(end, compress(load(offsets + i), bits));
      end += std::popcount(bits);
    }
    bool* const keep = keep_ + chunks_.begin(chunk);
    for (const uint32_t index : std::span(offsets, end)) keep[index] = !keep[index];
  }

  const FloatSpan losses_;
  const double alpha_;
  bool* const keep_;
  const ChunkedRange chunks_;
  const int64_t capacity_;  // for the candidates of one chunk
  const SampleIntervals intervals_;
  const FloatTail tail_;
  const float scale_, offset_;
  CodeRange mean_codes_ = {}, threshold_codes_ = {};
  int8_t first_removed_code_ = 0;
  float* candidate_losses_ = nullptr;
  uint32_t* candidate_offsets_ = nullptr;  // within the chunk
  size_t candidate_counts_[ChunkedRange::kMaxChunks];
};

}  // namespace fastbdr::FASTBDR_TARGET
