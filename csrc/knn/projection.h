// The PCA pre-transform, which maps rows to the low-dimensional points that the index stores.
#pragma once

#include <span>

#include "knn/dynamic_schedule.h"
#include "knn/kernels.h"

namespace fastbdr::knn {

inline constexpr int kMaxDimensions = 65536;  // so that a dot product of codes fits an int32

enum class Metric { kEuclidean, kCosine };

// Normalizes rows under the cosine metric, centers and scales them, and projects them on
// orthonormal components. Up to rounding, the projection never increases a distance.
//
// A row with NaN, an infinity or a value whose square overflows throws std::invalid_argument.
class Projection {
 public:
  static constexpr int kTileRows = 8;  // the rows that one call of the kernel projects

  // `components` is [component][dimension]. If it is empty, points keep all their dimensions.
  Projection(std::span<const double> mean, float scale, std::span<const float> components,
             Metric metric);

  int dimensions() const { return dimensions_; }
  int padded_dimensions() const { return padded_dimensions_; }
  // The dimensions of a point: without padding, padded for the codes, and padded for storage.
  int point_dimensions() const { return has_components() ? width_ : dimensions_; }
  int width() const { return width_; }
  int stride() const { return round_up(width_, kBlockSize); }
  bool has_components() const { return !components_.empty(); }
  float scale() const { return scale_; }
  bool is_cosine() const { return metric_ == Metric::kCosine; }
  int64_t nbytes() const { return count_bytes(mean_, float32_mean_, components_); }

  // Writes the points of `count` <= kTileRows rows, and their norms before the projection.
  // A row too far from the data for float32 gets the origin and an infinite norm.
  void apply(const MatrixView& rows, int64_t first, int count, float* points, float* norms) const;
  PointMatrix apply(const MatrixView& rows, InterruptCheck check_interrupt) const;

  // Writes the centered and scaled row as an int16 vector of norm kInt16Norm. Returns its norm.
  float quantize_row(const MatrixView& rows, int64_t index, int16_t* out) const;

  // Writes the row in float64, normalized under the cosine metric. Returns the factor applied:
  // 1 under the Euclidean metric, else the inverse norm, or 0 for a zero vector.
  double load_row(const MatrixView& rows, int64_t index, double* out) const;

  // Returns a bound on the rounding error of the point of a row with this norm.
  float bound_quantization_error(float norm) const { return relative_error_ * norm; }
  // Returns a bound on the distance between the points of a query and of a row, given the squared
  // distance between the rows.
  float bound_point_distance(double squared_distance, float query_norm) const;

 private:
  float center_row(const MatrixView& rows, int64_t index, float* out) const;

  const Kernels& kernels_ = get_kernels();
  int dimensions_, padded_dimensions_, width_;
  Metric metric_;
  float scale_;
  float norm_bound_ = 1.0001f;    // on the operator norm of the quantized components
  float relative_error_ = 1e-6f;  // bounds a row's quantization error, relative to its norm
  Buffer<double> mean_;
  Buffer<float> float32_mean_;  // empty unless it equals `mean_`
  Buffer<int16_t> components_;
};

}  // namespace fastbdr::knn
