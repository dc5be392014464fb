// An 8-bit scalar quantizer (SQ8) over all dimensions of each sample: the first refinement stage.
// For wide rows it ranks most candidates with a quarter of the memory traffic of float32.
#pragma once

#include "knn/projection.h"

namespace fastbdr::knn {

class SQ8Codes {
 public:
  struct DistanceEstimate {
    float squared_distance;  // in the projection's scale
    float standard_error;
  };

  SQ8Codes() = default;
  // The result is empty if reading the samples themselves is as fast.
  SQ8Codes(const MatrixView& samples, const Projection& projection, InterruptCheck check_interrupt);

  bool empty() const { return codes_.empty(); }
  int64_t nbytes() const { return count_bytes(codes_, factors_); }
  const int8_t* operator[](int64_t sample) const { return &codes_[sample * padded_dimensions_]; }

  // `query` and `query_norm` come from Projection::quantize_row. Prefetches `next_sample`.
  DistanceEstimate estimate_distance(const int16_t* query, float query_norm, int64_t sample,
                                     int64_t next_sample) const {
    const auto [scale, norm] = factors_[sample];
    const float dot =
        compute_dot_(query, (*this)[sample], padded_dimensions_, (*this)[next_sample]);
    constexpr float kRoundingDeviation = 0.29f;  // of a uniform error in [−0.5, 0.5]
    return {query_norm * query_norm + norm * norm - 2 * dot * scale * query_norm / kInt16Norm,
            2 * kRoundingDeviation * query_norm * scale + 1e-4f * query_norm * norm};
  }

 private:
  struct RowFactors {
    float scale, norm;
  };

  decltype(Kernels::compute_dot) compute_dot_ = get_kernels().compute_dot;
  int padded_dimensions_ = 0;
  Buffer<int8_t> codes_;
  std::vector<RowFactors> factors_;
};

}  // namespace fastbdr::knn
