// The forward pass of cross-entropy.
#include "cpu/kernels.h"
#include "cpu/row_reduction.h"
#include "cpu/subnormals.h"

namespace fastbdr::FASTBDR_TARGET {
namespace {

template <class T>
class ForwardKernel {
  using acc_t = acc_type<T>;
  using V = Vector<acc_t>;
  using Ints = IntsLike<V>;

 public:
  explicit ForwardKernel(const CrossEntropyParams& params)
      : params_(params),
        class_weight_(static_cast<const acc_t*>(params.batch.class_weight)),
        smoothing_(params.label_smoothing, params.batch.class_count),
        class_weight_sum_(smoothing_.is_enabled() ? sum_class_weights() : 0),
        reducer_{params.batch.class_count, class_weight_, smoothing_.is_enabled(),
                 static_cast<bool>(params.stats)},
        min_margin_threshold_(find_min_margin_threshold()) {}

  void run() const {
    const auto task = [&](int64_t begin, int64_t end) { return process_rows(begin, end); };
    params_.store_totals<acc_t>(parallel_reduce_chunks(split_rows(params_.batch), task));
  }

 private:
  acc_t sum_class_weights() const {
    if (!class_weight_) return acc_t(params_.batch.class_count);
    double sum = 0;
    for (int64_t c = 0; c < params_.batch.class_count; ++c) sum += class_weight_[c];
    return acc_t(sum);
  }

  // Most tiles have no margin above this, and need no lookup of their thresholds.
  acc_t find_min_margin_threshold() const {
    const auto [values, class_count] = params_.margin_thresholds;
    // They are not negative, so their bits have their order, and an integer minimum vectorizes.
    int32_t min_bits = bit_cast<int32_t>(kInfinity<float>);
    for (int64_t i = 0; i < class_count * class_count; ++i)
      min_bits = min(min_bits, bit_cast<int32_t>(values[i]));
    return bit_cast<float>(max(min_bits, 0));
  }

  // The stages of one tile form a dependency chain. Running each stage on several tiles gives
  // instruction-level parallelism.
  LossTotals process_rows(int64_t begin, int64_t end) const {
    const FlushSubnormals flush_subnormals;
    constexpr int kMaxTiles = 8;
    Tile<T> tiles[kMaxTiles];
    Ints targets[kMaxTiles];
    RowReduction<acc_t> reductions[kMaxTiles];
    V log_exp_sums[kMaxTiles];
    Doubles loss_sum = {}, weight_sum = {};
    while (begin < end) {
      int count = 0;
      for (; count < kMaxTiles && begin < end; begin += tiles[count++].row_count) {
        tiles[count] = Tile<T>::make(params_.batch, begin, end);
        targets[count] = tiles[count].load_targets(params_.ignore_index);
      }
      for (int i = 0; i < count; ++i) reducer_.reduce(tiles[i], targets[i], reductions[i]);
      for (int i = 0; i < count; ++i) log_exp_sums[i] = log_positive(reductions[i].sums.exp_sum);
      for (int i = 0; i < count; ++i)
        store_outputs(tiles[i], targets[i], reductions[i], log_exp_sums[i], loss_sum, weight_sum);
    }
    return {reduce_sum(loss_sum), reduce_sum(weight_sum)};
  }

  // 0 in the lanes without a target.
  FASTBDR_INLINE V load_sample_weights(const Tile<T>& tile, Ints targets) const {
    if (params_.table) {
      return Tile<T>::gather(targets, [&](int row, int64_t) {
        return params_.table.get_weight(params_.table.index[tile.first_row + row]);
      });
    }
    if (!params_.sample_weight) return targets >= 0 ? splat<V>(1) : V{};
    const auto get_weight = [&](int row, int64_t = 0) {
      return params_.sample_weight[(tile.first_row + row) / params_.rows_per_sample];
    };
    if (tile.first_row % params_.rows_per_sample + tile.row_count <= params_.rows_per_sample)
      return targets >= 0 ? splat<V>(get_weight(0)) : V{};
    return Tile<T>::gather(targets, get_weight);
  }

  FASTBDR_INLINE V mask_rows(const Tile<T>& tile, Ints targets,
                             const RowReduction<acc_t>& reduction, V weights) const {
    if (!params_.margin_thresholds) return weights;
    const V margins = targets >= 0 ? reduction.top2.get_margin(reduction.sums.target_logit) : V{};
    const Ints may_exceed = margins > min_margin_threshold_;
    if (reduce_sum(may_exceed) == 0) return weights;
    return Tile<T>::gather(may_exceed ? targets : Ints{} - 1,
                           [&](int row, int64_t label) {
                             return params_.is_masked(tile.first_row + row, label,
                                                      reduction.top2.first_class[row],
                                                      float(margins[row]));
                           }) != 0
               ? V{}
               : weights;
  }

  FASTBDR_INLINE void store_outputs(const Tile<T>& tile, Ints targets,
                                    const RowReduction<acc_t>& reduction, V log_exp_sum,
                                    Doubles& loss_sum, Doubles& weight_sum) const {
    V target_weight = targets >= 0 ? splat<V>(1) : V{};
    if (class_weight_)
      target_weight = Tile<T>::gather(targets, [&](int, int64_t c) { return class_weight_[c]; });
    const RowLoss<V> result = smoothing_.compute_loss(
        reduction.sums, log_exp_sum, target_weight,
        mask_rows(tile, targets, reduction, load_sample_weights(tile, targets)), class_weight_sum_);
    for (int part = 0; part < kParts<acc_t>; ++part) {
      loss_sum += widen_part(result.loss, part);
      weight_sum += widen_part(target_weight, part);
    }

    if (params_.losses) tile.store_values(static_cast<acc_t*>(params_.losses), result.loss);
    if (params_.saved) {
      result.coefficients.store(params_.batch.row_count, [&](int64_t offset, V values) {
        tile.store_values(static_cast<acc_t*>(params_.saved) + offset, values);
      });
    }
    if (params_.stats) store_stats(tile, targets, reduction, result.nll);
    if (params_.is_valid)
      tile.store_values(reinterpret_cast<uint8_t*>(params_.is_valid), -(targets >= 0));
  }

  FASTBDR_INLINE void store_stats(const Tile<T>& tile, Ints targets,
                                  const RowReduction<acc_t>& reduction, V nll) const {
    const RowStatsView& stats = params_.stats;
    const auto& top2 = reduction.top2;
    const V target_logit = reduction.sums.target_logit, unknown = splat<V>(kNaN<acc_t>);
    tile.store_values(stats.loss, targets >= 0 ? nll : unknown);
    tile.store_values(stats.margin, targets >= 0 ? top2.get_margin(target_logit) : unknown);
    tile.store_values(stats.top2_gap, targets >= 0 ? top2.get_top2_gap(target_logit) : unknown);
    tile.store_values(stats.given_label, targets);
    tile.store_values(stats.top_other_class, targets >= 0 ? top2.first_class : targets);
  }

  const CrossEntropyParams params_;
  const acc_t* const class_weight_;
  const LabelSmoothing<acc_t> smoothing_;
  const acc_t class_weight_sum_;
  const RowReducer<T> reducer_;
  const acc_t min_margin_threshold_;
};

}  // namespace

void compute_cross_entropy(const CrossEntropyParams& params) {
  dispatch_float_type(params.batch.dtype, [&]<class T>(T) { ForwardKernel<T>(params).run(); });
}

}  // namespace fastbdr::FASTBDR_TARGET
