#include "knn/inverted_lists.h"

#include <cmath>

namespace fastbdr::knn {

int64_t InvertedLists::allocate_ranges(const Partition& partition) {
  int32_t entry_count = 0, block_count = 0;
  for (int32_t list = 0; list < partition.count(); ++list) {
    const int32_t size = partition[list].size();
    ranges_.push_back({entry_count, block_count, size, 0});
    entry_count += size;
    block_count += ceil_div(size, kBlockSize);
    max_list_size_ = std::max(max_list_size_, size);
  }
  return int64_t{block_count} * kBlockSize;
}

InvertedLists::InvertedLists(const PointMatrix& points, const Partition& partition, int dimensions)
    : width_(dimensions) {
  points_.resize(allocate_ranges(partition) * width_, kInfinity<float>);
  for (int32_t list = 0; list < list_count(); ++list) {
    int64_t slot = get_first_slot(list);
    for (const int32_t item : partition[list]) {
      float* column = &points_[slot / kBlockSize * kBlockSize * width_ + slot % kBlockSize];
      for (int i = 0; i < width_; ++i) column[i * kBlockSize] = points[item][i];
      ++slot;
    }
  }
}

InvertedLists::InvertedLists(PointMatrix centroids, const PointMatrix& points,
                             const Partition& partition, InterruptCheck check_interrupt)
    : width_(centroids.width()), centroids_(std::move(centroids)) {
  const int64_t slot_count = allocate_ranges(partition);
  codes_.resize(slot_count * width_);
  scales_.resize(slot_count);
  squared_norms_.resize(slot_count, kInfinity<float>);

  parallel_for_dynamic(list_count(), 16, check_interrupt, [&](int64_t begin, int64_t end) {
    for (int32_t list = begin; list < end; ++list) {
      float& max_error = ranges_[list].quantization_error;
      int64_t slot = get_first_slot(list);
      for (const int32_t item : partition[list]) {
        max_error = std::max(max_error, encode_residual(points[item], centroids_[list], slot++));
      }
    }
  });
}

float InvertedLists::encode_residual(const float* point, const float* centroid, int64_t slot) {
  float abs_max = 1e-15f;
  for (int i = 0; i < width_; ++i) abs_max = std::max(abs_max, std::abs(point[i] - centroid[i]));
  scales_[slot] = (bit_cast<uint32_t>(abs_max / kMaxCode) >> 16) + 1;  // rounded up to bfloat16
  const float scale = widen(BFloat16{scales_[slot]}), inverse_scale = 1 / scale;

  uint8_t* codes = &codes_[slot / kBlockSize * kBlockSize * width_ + slot % kBlockSize * 4];
  int64_t code_squares = 0;
  float squared_error = 0;
  for (int i = 0; i < width_; ++i) {
    const float residual = point[i] - centroid[i];
    const int code = int(residual * inverse_scale + (kCodeZeroPoint + 0.5f)) - kCodeZeroPoint;
    codes[i / 4 * 4 * kBlockSize + i % 4] = code + kCodeZeroPoint;
    code_squares += code * code;
    squared_error += (residual - code * scale) * (residual - code * scale);
  }
  squared_norms_[slot] = code_squares * scale * scale;
  // The second term bounds the float32 cancellation error in scan_list.
  return std::sqrt(squared_error) + 1e-3f * std::sqrt(squared_norms_[slot]) + 1e-17f;
}

}  // namespace fastbdr::knn
