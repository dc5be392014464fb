// Binary cross-entropy with logits: the loss, its gradient and the statistics in one pass.
#include "cpu/convert.h"
#include "cpu/kernels.h"
#include "cpu/subnormals.h"
#include "cpu/threads.h"
#include "cpu/vector_math.h"

namespace fastbdr::FASTBDR_TARGET {
namespace {

// The first `count` lanes. The others hold arbitrary values.
template <class T>
FASTBDR_INLINE auto load_strided(const T* source, int64_t stride, int64_t count) {
  if (stride == 1) return load_widened(source, count);
  if (stride == 0) return splat<Vector<acc_type<T>>>(widen(*source));
  T lanes[kLanes<acc_type<T>>] = {};
  for (int64_t i = 0; i < count; ++i) lanes[i] = source[i * stride];
  return load_widened(lanes);
}

template <class V>
FASTBDR_INLINE void store_strided(LaneOf<V>* destination, int64_t stride, V values, int64_t count) {
  if (stride == 1) return store_narrowed(destination, values, count);
  for (int64_t i = 0; i < count; ++i) destination[i * stride] = values[i];
}

template <class T>
class BinaryKernel {
  using acc_t = acc_type<T>;
  using V = Vector<acc_t>;
  using Ints = IntsLike<V>;
  using Int = LaneOf<Ints>;
  using LaneState = BinaryRowState<V, Ints>;
  using RowState = BinaryRowState<acc_t, Int>;
  static constexpr int64_t kStep = kLanes<acc_t>;

 public:
  explicit BinaryKernel(const BinaryCrossEntropyParams& params)
      : params_(params), scale_(acc_t(1 / params.get_denominator())) {}

  void run() const {
    constexpr int64_t kMinChunkLogits = 8192;
    const int64_t grain_size = ceil_div(kMinChunkLogits, max(params_.label_count, int64_t{1}));
    const ChunkedRange chunks(params_.row_count, grain_size);
    params_.store_totals<acc_t>(parallel_reduce_chunks(chunks, [&](int64_t begin, int64_t end) {
      const FlushSubnormals flush_subnormals;
      LossTotals totals;
      if (params_.label_count >= kStep / 2) {
        for (int64_t row = begin; row < end; ++row) totals.loss += process_long_row(row);
      } else {
        for (int64_t row = begin; row < end; row += kStep)
          totals.loss += process_short_rows(row, min(kStep, end - row));
      }
      return totals;
    }));
  }

 private:
  enum class Axis { kRows, kLabels };

  // Processes `count` elements from (row, label) on, along `axis`.
  template <Axis axis>
  FASTBDR_INLINE void process_vector(int64_t row, int64_t label, int64_t count, V sample_weight,
                                     LaneState& state) const {
    const auto load_operand = [&]<class Element>(const StridedMatrix& matrix,
                                                 Element) __attribute__((always_inline)) {
      if (!matrix.data) return splat<V>(1);
      const int64_t stride = axis == Axis::kRows ? matrix.row_stride : matrix.label_stride;
      return load_strided(matrix.get_pointer<Element>(row, label), stride, count);
    };
    const BinaryInputs<V> inputs = {load_operand(params_.logits, T{}),
                                    load_operand(params_.target, acc_t{}),
                                    load_operand(params_.weight, acc_t{}),
                                    load_operand(params_.pos_weight, acc_t{}), sample_weight};
    const V exponential = exp_nonpositive(inputs.get_negative_magnitude());
    BinaryTerms<V> terms(inputs, exponential, log_positive(1 + exponential));

    const int64_t offset = row * params_.label_count + label;
    const int64_t stride = axis == Axis::kRows ? params_.label_count : 1;
    if (params_.losses)
      store_strided(static_cast<acc_t*>(params_.losses) + offset, stride, terms.loss, count);
    if (params_.gradient) {
      store_strided(static_cast<acc_t*>(params_.gradient) + offset, stride, terms.gradient * scale_,
                    count);
    }
    if constexpr (axis == Axis::kRows) return state.add(terms, inputs.target, splat<Ints>(label));
    if (count < kStep) {
      const auto is_used = iota<Ints>() < Int(count);
      terms.loss = is_used ? terms.loss : V{};
      terms.nll = is_used ? terms.nll : V{};
      terms.margin = is_used ? terms.margin : splat<V>(-kInfinity<acc_t>);
    }
    state.add(terms, inputs.target, iota<Ints>() + Int(label));
  }

  // One row per lane. Returns the sum of the losses.
  double process_short_rows(int64_t first_row, int64_t row_count) const {
    acc_t weights[kStep] = {};
    for (int64_t i = 0; i < row_count; ++i) weights[i] = load_sample_weight(first_row + i);
    LaneState lanes;
    for (int64_t label = 0; label < params_.label_count; ++label)
      process_vector<Axis::kRows>(first_row, label, row_count, load(weights), lanes);
    for (int64_t i = 0; params_.stats && i < row_count; ++i)
      store_stats(first_row + i, {0, lanes.nll_sum[i], lanes.margin[i], lanes.given_class[i]});
    return reduce_sum(lanes.loss_sum);
  }

  // One label per lane. Returns the sum of the losses.
  double process_long_row(int64_t row) const {
    // Blocked summation, so that small terms are not rounded away against a large sum.
    constexpr int64_t kBlockSize = 256 * kStep;
    const V sample_weight = splat<V>(load_sample_weight(row));
    RowState state;
    for (int64_t begin = 0; begin < params_.label_count; begin += kBlockSize) {
      const int64_t end = min(begin + kBlockSize, params_.label_count);
      LaneState lanes;
      for (int64_t label = begin; label < end; label += kStep)
        process_vector<Axis::kLabels>(row, label, min(kStep, end - label), sample_weight, lanes);
      const acc_t margin = reduce_max(lanes.margin);
      const Ints classes = lanes.margin < margin ? splat<Ints>(INT32_MAX) : lanes.given_class;
      state.merge(
          {reduce_sum(lanes.loss_sum), reduce_sum(lanes.nll_sum), margin, reduce_min(classes)});
    }
    if (params_.stats) store_stats(row, state);
    return state.loss_sum;
  }

  FASTBDR_INLINE float load_sample_weight(int64_t row) const {
    float weight = params_.sample_weight ? params_.sample_weight[row] : 1;
    if (params_.table) weight = params_.table.get_weight(params_.table.index[row]);
    if (params_.table_weights) params_.table_weights[row] = weight;
    return weight;
  }

  FASTBDR_INLINE void store_stats(int64_t row, const RowState& state) const {
    params_.stats.store(row, state.get_stats(params_.label_count));
  }

  const BinaryCrossEntropyParams params_;
  const acc_t scale_;
};

}  // namespace

void compute_binary_cross_entropy(const BinaryCrossEntropyParams& params) {
  dispatch_float_type(params.dtype, [&]<class T>(T) { BinaryKernel<T>(params).run(); });
}

}  // namespace fastbdr::FASTBDR_TARGET
