// The inverted lists of one level of the index, encoded by a residual scalar quantizer.
//
// An entry's residual from its list's centroid is stored as 7-bit codes with one scale per entry.
// Residuals are small where the data is dense, so the precision adapts to the density. A level
// stores float32 points instead if the codes would be too coarse or would save no memory.
#pragma once

#include "knn/clustering.h"
#include "knn/kernels.h"

namespace fastbdr::knn {

class InvertedLists {
 public:
  InvertedLists() = default;
  // Quantizes `points`. Entries are numbered consecutively, in the order of `partition`.
  InvertedLists(PointMatrix centroids, const PointMatrix& points, const Partition& partition,
                InterruptCheck check_interrupt);
  // Stores `points` unquantized. They must be zero beyond the first `dimensions`.
  InvertedLists(const PointMatrix& points, const Partition& partition, int dimensions);

  int32_t list_count() const { return ranges_.size(); }
  int32_t first_entry(int32_t list) const { return ranges_[list].first_entry; }
  int32_t list_size(int32_t list) const { return ranges_[list].size; }
  int32_t max_list_size() const { return max_list_size_; }
  // The maximum distance between an entry of this list and its decoded position.
  float quantization_error(int32_t list) const { return ranges_[list].quantization_error; }
  int64_t nbytes() const {
    return centroids_.nbytes() + count_bytes(ranges_, points_, codes_, scales_, squared_norms_);
  }

  // Returns the list that contains `entry`.
  int32_t find_list(int32_t entry) const {
    const auto next = std::ranges::upper_bound(ranges_, entry, {}, &ListRange::first_entry);
    return next - ranges_.begin() - 1;
  }

  ListView operator[](int32_t list) const {
    const int64_t slot = get_first_slot(list);
    const int size = list_size(list);
    if (!points_.empty()) return {&points_[slot * width_], {}, {}, {}, {}, size, width_};
    return {.points = nullptr,
            .centroid = centroids_[list],
            .codes = &codes_[slot * width_],
            .scales = &scales_[slot],
            .squared_norms = &squared_norms_[slot],
            .size = size,
            .width = width_};
  }

 private:
  struct ListRange {
    int32_t first_entry, first_block, size;
    float quantization_error;
  };

  // A slot is a position in the storage, where each list is padded to a multiple of kBlockSize.
  int64_t get_first_slot(int32_t list) const {
    return int64_t{ranges_[list].first_block} * kBlockSize;
  }
  // Fills `ranges_`, and returns the total number of slots.
  int64_t allocate_ranges(const Partition& partition);
  // Returns a bound on the quantization error.
  float encode_residual(const float* point, const float* centroid, int64_t slot);

  int width_ = 0;
  PointMatrix centroids_;
  std::vector<ListRange> ranges_;
  int32_t max_list_size_ = 0;
  Buffer<float> points_;
  Buffer<uint8_t> codes_;
  Buffer<uint16_t> scales_;
  Buffer<float> squared_norms_;
};

}  // namespace fastbdr::knn
