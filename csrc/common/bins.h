// The histogram's bins. They do not depend on the data, so counting needs no separate pass.
#pragma once

#include <cmath>

#include "common/portable.h"

namespace fastbdr {

// Evenly spaced from `low` to `high`, in the loss or in its binary logarithm. The first and the
// last bin also count the values outside that range.
struct Bins {
  static constexpr int kMaxCount = 16384;

  int count;
  bool logarithmic = true;
  double low = -20;
  double high = 12;

  FASTBDR_INLINE double get_edge(int i) const {
    const double position = i == count ? high : low + i * ((high - low) / count);
    return logarithmic ? exp2(position) : position;
  }

  // After truncation, the bin of `position` or the bin before it, even if `position` comes from an
  // approximate logarithm. The result is a valid bin for NaN too.
  template <class V, class acc_t>
  FASTBDR_INLINE V estimate_bin(V position) const {
    const V bin = (position - acc_t(low)) * acc_t(count / (high - low)) - acc_t(0.5);
    return min(max(bin, V{}), V{} + acc_t(count - 1));
  }

  // The exact bin, given `get_edge(estimate + 1)`.
  FASTBDR_INLINE int correct_bin(int estimate, double loss, double next_edge) const {
    return min(estimate + (loss >= next_edge), count - 1);
  }
};

}  // namespace fastbdr
