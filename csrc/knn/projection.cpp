#include "knn/projection.h"

#include <cmath>

#include "knn/checks.h"

namespace fastbdr::knn {
namespace {

// The scale maps the samples' values to [−1, 1]. Beyond this squared norm, float32 cannot rank
// the distances from a query to the samples.
constexpr float kMaxSquaredNorm = 1e9f;
constexpr int kMaxComponents = 1024;

double compute_checked_squared_norm(const double* row, int dimensions) {
  const double squared_norm =
      get_kernels().compute_squared_distance(row, row, DType::kFloat64, dimensions, 0, row);
  check_argument(squared_norm <= 1e305,
                 "X must be finite and within ±1e150, got NaN, infinity or a larger value");
  return squared_norm;
}

}  // namespace

Projection::Projection(std::span<const double> mean, float scale, std::span<const float> components,
                       Metric metric)
    : metric_(metric),
      scale_(scale),
      mean_(mean.begin(), mean.end()),
      float32_mean_(mean.begin(), mean.end()) {
  check_range("the length of mean", mean.size(), 1, kMaxDimensions);
  check_argument(scale > 0 && is_finite(scale), "scale must be positive and finite, got ", scale);
  check_argument(components.size() % (kPanelSize * mean.size()) == 0,
                 "the size of components must be a multiple of ", kPanelSize * mean.size(),
                 ", got ", components.size());
  dimensions_ = mean.size();
  const int64_t component_count = components.size() / dimensions_;
  check_range("the number of components", component_count, 0,
              std::min(dimensions_, kMaxComponents));
  if (!std::ranges::equal(mean_, float32_mean_)) float32_mean_ = {};
  padded_dimensions_ = round_up(dimensions_, kCacheLineBytes);
  width_ = components.empty() ? round_up(dimensions_, kWidthMultiple) : component_count;
  if (components.empty()) return;

  components_.resize(int64_t{width_} * padded_dimensions_);
  for (int64_t component = 0; component < width_; ++component) {
    const std::span<const float> values = components.subspan(component * dimensions_, dimensions_);
    int16_t* panel = &components_[component / kPanelSize * kPanelSize * padded_dimensions_];
    double squared_norm = 0;
    for (const double value : values) squared_norm += value * value;
    check_argument(std::abs(squared_norm - 1) < 1e-3, "components[", component,
                   "] must have norm 1, got ", std::sqrt(squared_norm));
    for (int i = 0; i < dimensions_; ++i) {
      panel[(i / 2 * kPanelSize + component % kPanelSize) * 2 + i % 2] =
          std::lrint(std::clamp(values[i], -1.0f, 1.0f) * kInt16Norm);
    }
  }
  relative_error_ += 0.5f * std::sqrt(float(dimensions_)) / kInt16Norm;
  norm_bound_ += relative_error_ * std::sqrt(float(width_));
}

float Projection::center_row(const MatrixView& rows, int64_t index, float* out) const {
  const auto load_as_float64 = [&] {
    thread_local Buffer<double> scratch;
    load_row(rows, index, ensure_size(scratch, dimensions_));
    return scratch.data();
  };
  const bool converts = is_cosine() || (float32_mean_.empty() && rows.dtype != DType::kFloat64);
  const void* row = converts ? static_cast<const void*>(load_as_float64()) : rows.row(index);
  const DType dtype = converts ? DType::kFloat64 : rows.dtype;
  const void* mean =
      dtype == DType::kFloat64 ? static_cast<const void*>(mean_.data()) : float32_mean_.data();
  const float squared_norm = kernels_.center_row(row, dtype, dimensions_, mean, scale_, out);
  if (squared_norm < kMaxSquaredNorm) return std::sqrt(squared_norm) + 1e-15f;
  compute_checked_squared_norm(load_as_float64(), dimensions_);  // throws for NaN
  std::fill_n(out, dimensions_, 0.0f);
  return kInfinity<float>;
}

float Projection::quantize_row(const MatrixView& rows, int64_t index, int16_t* out) const {
  thread_local Buffer<float> scratch;
  const int centered_size = round_up(dimensions_, kBlockSize);
  float* centered = ensure_size(scratch, centered_size);
  const float norm = center_row(rows, index, centered);
  kernels_.quantize_to_int16(centered, centered_size, kInt16Norm / norm, out);
  std::fill(out + centered_size, out + padded_dimensions_, 0);
  return norm;
}

void Projection::apply(const MatrixView& rows, int64_t first, int count, float* points,
                       float* norms) const {
  if (!has_components()) {
    for (int i = 0; i < count; ++i) norms[i] = center_row(rows, first + i, points + i * stride());
    return;
  }
  thread_local Buffer<int16_t> scratch;
  int16_t* quantized = ensure_size(scratch, kTileRows * padded_dimensions_);
  float factors[kTileRows];
  for (int i = 0; i < count; ++i) {
    norms[i] = quantize_row(rows, first + i, quantized + i * padded_dimensions_);
    factors[i] = is_finite(norms[i]) ? norms[i] / (kInt16Norm * kInt16Norm) : 0;
  }
  kernels_.project(quantized, factors, count, padded_dimensions_, components_.data(), width_,
                   points);
}

PointMatrix Projection::apply(const MatrixView& rows, InterruptCheck check_interrupt) const {
  check_argument(rows.dimensions == dimensions_, "samples must have ", dimensions_,
                 " features, got ", rows.dimensions);
  PointMatrix points(rows.row_count, width_);
  const auto project_chunk = [&](int64_t begin, int64_t end) {
    for (int64_t first = begin; first < end; first += kTileRows) {
      float norms[kTileRows] = {};
      apply(rows, first, std::min<int64_t>(kTileRows, end - first), points[first], norms);
      check_argument(std::ranges::max(norms) < kInfinity<float>,
                     "mean and scale must map the samples near [-1, 1], got a squared norm above ",
                     kMaxSquaredNorm);
    }
  };
  parallel_for_dynamic(rows.row_count, 64 * kTileRows, check_interrupt, project_chunk);
  return points;
}

double Projection::load_row(const MatrixView& rows, int64_t index, double* out) const {
  kernels_.convert_to_float64(rows.row(index), rows.dtype, dimensions_, out);
  if (!is_cosine()) return 1;
  const double squared_norm = compute_checked_squared_norm(out, dimensions_);
  const double factor = squared_norm > 0 ? 1 / std::sqrt(squared_norm) : 0;
  for (int i = 0; i < dimensions_; ++i) out[i] *= factor;
  return factor;
}

float Projection::bound_point_distance(double squared_distance, float query_norm) const {
  // By the triangle inequality, the row's norm is at most query_norm + distance.
  const double distance = std::sqrt(squared_distance) * scale_;
  const double error = relative_error_ * (2 * query_norm + distance);
  return std::min(norm_bound_ * (distance + error) + 1e-14, 1e18);
}

}  // namespace fastbdr::knn
