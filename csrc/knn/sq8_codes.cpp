#include "knn/sq8_codes.h"

namespace fastbdr::knn {

SQ8Codes::SQ8Codes(const MatrixView& samples, const Projection& projection,
                   InterruptCheck check_interrupt) {
  if (samples.dtype == DType::kUInt8 || samples.dimensions < 6 * projection.width()) return;
  padded_dimensions_ = projection.padded_dimensions();
  codes_.resize(samples.row_count * padded_dimensions_);
  factors_.resize(samples.row_count);
  parallel_for_dynamic(samples.row_count, 512, check_interrupt, [&](int64_t begin, int64_t end) {
    Buffer<int16_t> row(padded_dimensions_);
    for (int64_t sample = begin; sample < end; ++sample) {
      const float norm = projection.quantize_row(samples, sample, row.data());
      int abs_max = 1;
      for (const int value : row) abs_max = std::max(abs_max, std::abs(value));
      const auto encode = [factor = 127.0f / abs_max](int value) {
        return int(value * factor + 128.5f) - 128;
      };
      std::ranges::transform(row, &codes_[sample * padded_dimensions_], encode);
      factors_[sample] = {norm * abs_max / (127 * kInt16Norm), norm};
    }
  });
}

}  // namespace fastbdr::knn
