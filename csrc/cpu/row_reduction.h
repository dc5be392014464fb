// The reductions over the classes for one tile: maximum, sum of exponentials and top-2 logits.
#pragma once

#include "common/cross_entropy.h"
#include "cpu/tile.h"
#include "cpu/vector_math.h"

namespace fastbdr::FASTBDR_TARGET {

template <class acc_t>
struct RowReduction {
  using V = Vector<acc_t>;

  SoftmaxSums<V> sums;
  Top2Logits<V, IntsLike<V>> top2;  // only with `needs_top2`
};

template <class T>
struct RowReducer {
  using acc_t = acc_type<T>;
  using V = Vector<acc_t>;
  using Ints = IntsLike<V>;
  using Int = LaneOf<Ints>;
  static constexpr int kStep = kLanes<acc_t>;

  int64_t class_count;
  const acc_t* class_weight;
  bool has_smoothing;
  bool needs_top2;

  FASTBDR_INLINE void reduce(const Tile<T>& tile, Ints targets, RowReduction<acc_t>& result) const {
    if (!has_long_rows(*tile.batch)) {
      // With strided classes, `with_columns` prefetches each class instead.
      const T* next_tile = tile.batch->layout.class_stride == 1 ? tile.get_logits(kStep) : nullptr;
      return tile.with_columns(
          [&](auto get_column) { reduce_columns(get_column, targets, next_tile, result); });
    }
    result.sums = {V{}, V{}, splat<V>(1), V{}};
    result.top2 = Top2Logits<V, Ints>::template make_empty<acc_t>();
    for (int row = 0; row < tile.row_count; ++row) {
      if (targets[row] >= 0) reduce_row(tile.get_logits(row), targets[row], result, row);
    }
  }

 private:
  // Blocked summation, so that small terms are not rounded away against a large sum.
  static constexpr int64_t kSumBlockSize = 128;

  template <class GetColumn>
  FASTBDR_INLINE void reduce_columns(GetColumn get_column, Ints targets, const T* next_tile,
                                     RowReduction<acc_t>& result) const {
    const V negative_infinity = splat<V>(-kInfinity<acc_t>);
    V target_logit = {}, max_logit = negative_infinity, exp_sum = {}, weighted_logit_sum = {};
    const auto for_each_column = [&](auto visit) __attribute__((always_inline)) {
      Ints class_index = {};
      for (int64_t c = 0; c < class_count; ++c, class_index += 1) {
        const V column = get_column(c);
        target_logit = targets == class_index ? column : target_logit;
        visit(column, class_index);
      }
    };
    if (needs_top2) {
      auto top2 = Top2Logits<V, Ints>::template make_empty<acc_t>();
      for_each_column([&](V column, Ints class_index) {
        top2.insert(targets == class_index ? negative_infinity : column, class_index);
      });
      result.top2 = top2;
      max_logit = targets >= 0 ? max(target_logit, top2.first) : top2.first;
    } else {
      for_each_column([&](V column, Ints) { max_logit = max(column, max_logit); });
    }
    for (int64_t begin = 0; begin < class_count; begin += kSumBlockSize) {
      const int64_t end = min(begin + kSumBlockSize, class_count);
      V block_sum = {};
#pragma GCC unroll 2
      for (int64_t c = begin; c < end; ++c) {
        if (next_tile) __builtin_prefetch(next_tile + c * kStep);
        block_sum += exp_nonpositive(get_column(c) - max_logit);
      }
      exp_sum += block_sum;
    }
    for (int64_t c = 0; has_smoothing && c < class_count; ++c)
      weighted_logit_sum += (get_column(c) - max_logit) * (class_weight ? class_weight[c] : 1);
    result.sums = {target_logit, max_logit, exp_sum, weighted_logit_sum};
  }

  // Writes lane `row` of `result`.
  void reduce_row(const T* logits, Int target, RowReduction<acc_t>& result, int row) const {
    const acc_t target_logit = result.sums.target_logit[row] = widen(logits[target]);
    if (needs_top2) {
      const Top2Logits<acc_t, Int> top2 = find_top2(logits, target);
      result.top2.first[row] = top2.first;
      result.top2.second[row] = top2.second;
      result.top2.first_class[row] = top2.first_class;
    }
    const acc_t max_logit = result.sums.max_logit[row] =
        needs_top2 ? max(target_logit, result.top2.first[row]) : find_max(logits);
    const int64_t prefetch_distance = max(class_count, int64_t{2048});  // the next row, or later
    result.sums.exp_sum[row] = sum_terms(logits, [&](int64_t c, V x) {
      __builtin_prefetch(logits + prefetch_distance + c, 0, 2);
      return exp_nonpositive(x - max_logit);
    });
    if (has_smoothing) {
      result.sums.weighted_logit_sum[row] = sum_terms(logits, [&](int64_t c, V x) {
        return class_weight ? (x - max_logit) * load(class_weight + c) : x - max_logit;
      });
    }
  }

  // Calls `visit(c, logits, mask_overlap)` for each vector of a long row. The last vector overlaps
  // the one before it, and `mask_overlap(values, fill_value)` replaces the repeated lanes.
  template <class Visit>
  FASTBDR_INLINE void for_each_vector(const T* logits, int64_t begin, int64_t end,
                                      Visit visit) const {
    int64_t c = begin;
#pragma GCC unroll 2
    for (; c + kStep <= end; c += kStep)
      visit(c, load_widened(logits + c), [](V x, V) { return x; });
    if (c == end) return;
    const int64_t last = end - kStep;
    const auto is_new = iota<Ints>() >= Int(c - last);
    visit(last, load_widened(logits + last),
          [&](V x, V fill_value) { return is_new ? x : fill_value; });
  }

  template <class GetTerm>
  FASTBDR_INLINE acc_t sum_terms(const T* logits, GetTerm get_term) const {
    V sum = {};
    for (int64_t begin = 0; begin < class_count; begin += kSumBlockSize * kStep) {
      V block_sum = {};
      for_each_vector(logits, begin, min(begin + kSumBlockSize * kStep, class_count),
                      [&](int64_t c, V x, auto mask_overlap) {
                        block_sum += mask_overlap(get_term(c, x), V{});
                      });
      sum += block_sum;
    }
    return reduce_sum(sum);
  }

  FASTBDR_INLINE acc_t find_max(const T* logits) const {
    V maxima[4];
    for (int i = 0; i < 4; ++i) maxima[i] = load_widened(logits + class_count - (i + 1) * kStep);
    for (int64_t c = 0; c + 4 * kStep < class_count; c += 4 * kStep) {
      for (int i = 0; i < 4; ++i) maxima[i] = max(maxima[i], load_widened(logits + c + i * kStep));
    }
    return reduce_max(max(max(maxima[0], maxima[1]), max(maxima[2], maxima[3])));
  }

  FASTBDR_INLINE Top2Logits<acc_t, Int> find_top2(const T* logits, Int target) const {
    const V negative_infinity = splat<V>(-kInfinity<acc_t>);
    auto lanes = Top2Logits<V, Ints>::template make_empty<acc_t>();
    for_each_vector(logits, 0, class_count, [&](int64_t c, V x, auto mask_overlap) {
      const Ints classes = iota<Ints>() + Int(c);
      lanes.insert(mask_overlap(classes == target ? negative_infinity : x, negative_infinity),
                   classes);
    });
    const acc_t first = reduce_max(lanes.first);
    const Int first_class =
        reduce_min(lanes.first == first ? lanes.first_class : splat<Ints>(INT32_MAX));
    return {first, reduce_max(lanes.first_class == first_class ? lanes.second : lanes.first),
            first_class};
  }
};

}  // namespace fastbdr::FASTBDR_TARGET
