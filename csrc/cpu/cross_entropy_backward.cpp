// The backward pass of cross-entropy: one read of the logits, and one write of the gradient.
#include <cstring>

#include "cpu/kernels.h"
#include "cpu/subnormals.h"
#include "cpu/tile.h"
#include "cpu/vector_math.h"

namespace fastbdr::FASTBDR_TARGET {
namespace {

template <class T>
class BackwardKernel {
  using acc_t = acc_type<T>;
  using V = Vector<acc_t>;
  using Ints = IntsLike<V>;
  using Int = LaneOf<Ints>;
  using Coefficients = GradCoefficients<V>;
  static constexpr int kStep = kLanes<acc_t>;

 public:
  explicit BackwardKernel(const CrossEntropyBackwardParams& params)
      : params_(params),
        class_count_(params.batch.class_count),
        class_weight_(static_cast<const acc_t*>(params.batch.class_weight)) {}

  void run() const {
    parallel_for_chunks(split_rows(params_.batch), [&](int64_t begin, int64_t end) {
      const FlushSubnormals flush_subnormals;
      while (begin < end) {
        const int64_t row_limit = min(end - begin, params_.grad_layout.count_uniform_rows(begin));
        begin += params_.batch.layout.class_stride == 1 ? write_tile(begin, row_limit)
                                                        : write_columns(begin, row_limit);
      }
    });
  }

 private:
  struct TileGradient {
    Coefficients coefficients;
    Ints targets;  // −1 for a row without gradient
  };

  FASTBDR_INLINE TileGradient load_tile_gradient(const Tile<T>& tile) const {
    const auto* saved = static_cast<const acc_t*>(params_.saved);
    const auto unscaled = Coefficients::load(
        params_.batch.row_count, [&](int64_t offset) { return tile.load_values(saved + offset); });
    const V grad_output = params_.is_grad_output_per_row
                              ? tile.load_values(params_.grad_output)
                              : splat<V>(*static_cast<const acc_t*>(params_.grad_output));
    // An ignored row has no gradient either, since its coefficients are 0.
    return {unscaled.scale_by(grad_output * params_.get_mean_scale<acc_t>()),
            unscaled.has_gradient(grad_output) ? tile.load_targets(-1) : Ints{} - 1};
  }

  FASTBDR_INLINE T* get_output(int64_t row) const {
    return static_cast<T*>(params_.grad_logits) + params_.grad_layout.get_offset(row);
  }

  // This and `write_columns` return the number of rows that they wrote. From `first_row` on, this
  // thread owns `row_limit` uniformly strided rows of the gradient.
  FASTBDR_INLINE int64_t write_tile(int64_t first_row, int64_t row_limit) const {
    const Tile<T> tile = Tile<T>::make(params_.batch, first_row, first_row + row_limit);
    const auto [coefficients, targets] = load_tile_gradient(tile);
    T* output = get_output(first_row);
    if (class_weight_ && reduce_sum(coefficients.smoothing_scale != 0) != 0) {
      write_rows(tile, output, row_limit, targets, coefficients,
                 [&](int64_t c) { return load_widened(class_weight_ + c, class_count_ - c); });
    } else {
      write_rows(tile, output, row_limit, targets, coefficients,
                 [](int64_t) { return splat<V>(1); });
    }
    return tile.row_count;
  }

  FASTBDR_INLINE static V compute_gradient(const Coefficients& coefficients, V logits, V weights,
                                           Ints classes, Ints targets) {
    const V gradient =
        coefficients.compute_gradient(exp_nonpositive(logits - coefficients.max_logit), weights);
    return classes == targets ? gradient - coefficients.target_scale : gradient;
  }

  // For strided classes. The loop over the tiles is innermost, so that accesses are sequential.
  int64_t write_columns(int64_t first_row, int64_t row_limit) const {
    const LogitsBatch& batch = params_.batch;
    const int64_t row_count =
        min(min(row_limit, batch.layout.count_uniform_rows(first_row)), kStridedBlockRows);
    TileGradient tiles[kStridedBlockRows / kStep];
    for (int64_t row = 0; row < row_count; row += kStep)
      tiles[row / kStep] =
          load_tile_gradient(Tile<T>::make(batch, first_row + row, first_row + row_count));

    const T* logits = batch.get_row<T>(first_row);
    T* output = get_output(first_row);
    for (Int c = 0; c < class_count_; ++c) {
      const V weight = splat<V>(class_weight_ ? class_weight_[c] : 1);
      for (int64_t row = 0; row < row_count; row += kStep) {
        const auto& [coefficients, targets] = tiles[row / kStep];
        __builtin_prefetch(logits + row + batch.layout.class_stride);
        __builtin_prefetch(output + row + params_.grad_layout.class_stride, 1);
        const V gradient =
            compute_gradient(coefficients, load_widened(logits + row, row_count - row), weight,
                             splat<Ints>(c), targets);
        store_narrowed(output + row, targets >= 0 ? gradient : V{}, row_count - row);
      }
      logits += batch.layout.class_stride;
      output += params_.grad_layout.class_stride;
    }
    return row_count;
  }

  // There is no reduction over a row, so this is faster than transposing at any class count.
  template <class LoadWeights>
  FASTBDR_INLINE void write_rows(const Tile<T>& tile, T* output, int64_t row_limit, Ints targets,
                                 const Coefficients& coefficients, LoadWeights load_weights) const {
    const int64_t class_count = class_count_;
    const int64_t input_stride = params_.batch.layout.inner_stride;
    const int64_t output_stride = params_.grad_layout.inner_stride;
    const T* logits = tile.get_logits();
    // Spill to memory, since a broadcast from memory is cheaper than one from a vector lane.
    acc_t fields[Coefficients::kFieldCount][kStep];
    Int target_lanes[kStep];
    coefficients.store(1, [&](int64_t field, V values) { store(fields[field], values); });
    store(target_lanes, targets);

    const auto compute_vector = [&](int row, int64_t c,
                                    int64_t count) __attribute__((always_inline)) {
      const auto row_coefficients =
          Coefficients::load(1, [&](int64_t field) { return splat<V>(fields[field][row]); });
      return compute_gradient(row_coefficients,
                              load_widened(logits + row * input_stride + c, count), load_weights(c),
                              iota<Ints>() + Int(c), splat<Ints>(target_lanes[row]));
    };
    const auto write_vector = [&](int row, int64_t c) __attribute__((always_inline)) {
      prefetch_stream<kRead>(logits + row * input_stride + c);
      prefetch_stream<kWrite>(output + row * output_stride + c);
      store_narrowed(output + row * output_stride + c, compute_vector(row, c, kStep), kStep);
    };
    const bool can_store_full_vectors = output != logits && output_stride == class_count &&
                                        (row_limit - kStep) * class_count >= kStep;
    if (class_count <= 4 * kStep && tile.row_count == kStep && can_store_full_vectors &&
        tile.can_load_full_vectors()) {
      // Descending, so that the next row's first vector overwrites what a row stores past its end.
      for (int64_t c = (class_count - 1) / kStep * kStep; c >= 0; c -= kStep) {
#pragma GCC unroll 4
        for (int row = 0; row < kStep; ++row) write_vector(row, c);
      }
    } else {
      for (int row = 0; row < tile.row_count; ++row) {
        if (target_lanes[row] < 0) continue;
        // The last vector overlaps the one before it, so it is read first: `output` may be
        // `logits`.
        const int64_t last = max(class_count - kStep, int64_t{0});
        const V last_gradient = compute_vector(row, last, class_count - last);
#pragma GCC unroll 4
        for (int64_t c = 0; c < last; c += kStep) write_vector(row, c);
        store_narrowed(output + row * output_stride + last, last_gradient, class_count - last);
      }
    }
    if (reduce_min(targets) >= 0) return;
    for (int row = 0; row < tile.row_count; ++row) {
      if (target_lanes[row] < 0)
        std::memset(output + row * output_stride, 0, class_count * sizeof(T));
    }
  }

  const CrossEntropyBackwardParams params_;
  const int64_t class_count_;
  const acc_t* const class_weight_;
};

}  // namespace

void compute_cross_entropy_gradient(const CrossEntropyBackwardParams& params) {
  dispatch_float_type(params.batch.dtype, [&]<class T>(T) { BackwardKernel<T>(params).run(); });
}

}  // namespace fastbdr::FASTBDR_TARGET
